//! Writes one attempt at a range into pending files.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use tokio::task::spawn_blocking;
use tranche_common::plan::TablePlan;
use tranche_common::range::{PendingFile, Progress};
use tranche_common::sink::{Attempt, Writer};
use tranche_common::{Result, crash};

use super::folder::{self, Folder};
use super::parquet::ParquetFile;

const FILE_BYTES: usize = 256 << 20;

pub struct FileWriter {
    folder: Folder,
    plan: Arc<TablePlan>,
    /// Carries the run, the range and the epoch, so no two attempts write one name.
    prefix: String,
    sequence: u32,
    open: Option<(String, ParquetFile)>,
    /// Whole files that no checkpoint names yet.
    finished: Vec<PendingFile>,
}

impl FileWriter {
    pub fn new(folder: Folder, plan: Arc<TablePlan>, attempt: &Attempt) -> Self {
        let prefix = format!("part-{}-{:05}-{:x}", plan.draft.tag, attempt.range, attempt.epoch);
        Self { folder, plan, prefix, sequence: 0, open: None, finished: Vec::new() }
    }

    async fn finish_file(&mut self) -> Result<()> {
        if let Some((name, file)) = self.open.take() {
            let (rows, bytes) = spawn_blocking(|| file.finish()).await??;
            self.finished.push(PendingFile { name, rows, bytes });
        }
        Ok(())
    }
}

#[async_trait]
impl Writer for FileWriter {
    async fn write(&mut self, rows: RecordBatch) -> Result<u64> {
        let count = rows.num_rows() as u64;
        let (name, file) = self.open.take().unzip();
        let name = name.unwrap_or_else(|| {
            self.sequence += 1;
            format!("{}-{}.parquet", self.prefix, self.sequence)
        });
        let (path, plan) = (self.folder.pending_path(&name), self.plan.clone());
        let file = spawn_blocking(move || {
            let mut file = file.map_or_else(|| ParquetFile::create(path, &plan, &rows), Ok)?;
            file.write(&rows).map(|()| file)
        });
        let (_, file) = self.open.insert((name, file.await??));
        if file.bytes() >= FILE_BYTES {
            self.finish_file().await?;
        }
        Ok(count)
    }

    fn wants_commit(&self) -> bool {
        !self.finished.is_empty()
    }

    async fn commit(&mut self, progress: &mut Progress) -> Result<()> {
        crash::point("before-commit");
        self.finish_file().await?;
        if !self.finished.is_empty() {
            folder::sync(&self.folder.pending).await?;
        }
        progress.files.append(&mut self.finished);
        progress.written = progress.files.iter().map(|file| file.rows).sum();
        Ok(())
    }

    async fn acknowledged(&mut self, progress: &Progress) -> Result<()> {
        if self.plan.draft.is_staged() { Ok(()) } else { self.folder.reveal(&progress.files).await }
    }
}
