//! A folder as a sink.

use std::sync::Arc;

use arrow_array::RecordBatch;
use async_trait::async_trait;
use tranche_common::job::ModeExt;
use tranche_common::plan::{Draft, TablePlan, Target, TargetColumn};
use tranche_common::range::{PendingFile, Progress, RangeId};
use tranche_common::sink::{Abilities, Attempt, Delivery, Hook, Published, Sealed, Sink, Writer};
use tranche_common::source::SourceTable;
use tranche_common::{Error, Result, crash};
use tranche_proto::Mode;

use super::Files;
use super::folder::Folder;
use super::manifest::{Manifest, Publication};
use super::parquet::{self, ParquetFile};
use super::writer::FileWriter;

/// Small enough for a batch to stay in the processor's cache between reader and encoder.
const BATCH_ROWS: u64 = 8192;

fn files_of(table: &Delivery) -> Vec<PendingFile> {
    table.ranges.iter().flat_map(|(_, progress)| progress.files.clone()).collect()
}

fn record(manifest: &mut Manifest, draft: &Draft, files: Vec<PendingFile>) {
    let Draft { run, job, tag, .. } = draft.clone();
    manifest.runs.push(Publication { run, job, tag, from: draft.spec.from_label.clone(), files });
}

/// In `insert_direct` a file is the readers' from its checkpoint on, and they may have moved it away.
async fn lost(folder: &Folder, table: &Delivery) -> Result<Vec<RangeId>> {
    let mut lost = Vec::new();
    for (range, progress) in table.ranges.iter().filter(|_| table.plan.draft.is_staged()) {
        for file in &progress.files {
            if !folder.is_pending(file).await? && !folder.is_visible(file).await? {
                lost.push(*range);
            }
        }
    }
    lost.dedup();
    Ok(lost)
}

/// Gives an empty table a file that shows its columns.
async fn write_empty(folder: &Folder, plan: Arc<TablePlan>) -> Result<PendingFile> {
    let name = format!("part-{}-empty.parquet", plan.draft.tag);
    let path = folder.pending_path(&name);
    let (rows, bytes) = tokio::task::spawn_blocking(move || {
        // An earlier attempt may have left half of it.
        let _ = std::fs::remove_file(&path);
        ParquetFile::create(path, &plan, &RecordBatch::new_empty(plan.target.schema()))?.finish()
    })
    .await??;
    Ok(PendingFile { name, rows, bytes })
}

#[async_trait]
impl Sink for Files {
    async fn probe(&self) -> Result<Abilities> {
        let nearest = self.root.ancestors().find(|path| path.exists()).unwrap_or(&self.root);
        if !nearest.is_dir() {
            let error = Error::invalid(format!("{} is not a folder", nearest.display()));
            return Err(error.advise("Choose a folder, or give a SQLite file as sqlite://PATH"));
        }
        let modes = vec![Mode::Insert, Mode::InsertDirect, Mode::TruncateInsert, Mode::Replace];
        Ok(Abilities { engine: "files".into(), modes, files: true, ..Abilities::default() })
    }

    async fn design(&self, draft: &Draft) -> Result<Target> {
        let folder = Folder::new(&self.root, draft)?;
        let manifest = folder.manifest().await?;
        let is_empty_file = |name: &String| manifest.files().any(|file| file.name == *name && file.rows == 0);
        let holds_rows = !folder.visible().await?.iter().all(is_empty_file);
        let mut target = Target {
            holds_rows,
            batch_rows: BATCH_ROWS,
            place: folder.path.display().to_string(),
            ..Target::default()
        };
        target.knows_job = manifest.runs.iter().any(|earlier| earlier.job == draft.job);
        for (feed, column) in draft.definition.columns.iter().enumerate() {
            let (kind, as_text) = parquet::kind(&column.kind);
            if as_text {
                let type_name = if column.type_name.is_empty() { &column.kind.to_string() } else { &column.type_name };
                target.warnings.push(format!("Parquet has no {type_name}, so `{}` arrives as text", column.name));
            }
            // `invalidDates` may change between attempts, and all files must agree.
            let nullable = column.nullable || kind.is_dated();
            target.ddl.push(format!("{} {kind}{}", column.name, if nullable { "" } else { " not null" }));
            target.columns.push(TargetColumn {
                feed,
                name: column.name.clone(),
                type_name: kind.to_string(),
                kind,
                nullable,
            });
        }
        Ok(target)
    }

    async fn prepare(&self, plan: &TablePlan, _resumed: bool) -> Result<Target> {
        Folder::new(&self.root, &plan.draft)?.create().await?;
        crash::point("prepare");
        Ok(plan.target.clone())
    }

    async fn open(&self, plan: Arc<TablePlan>, attempt: Attempt) -> Result<(Box<dyn Writer>, Progress)> {
        let writer = FileWriter::new(Folder::new(&self.root, &plan.draft)?, plan, &attempt);
        Ok((Box::new(writer), attempt.checkpoint))
    }

    async fn seal(&self, table: &Delivery) -> Result<Sealed> {
        let Draft { tag, spec, .. } = &table.plan.draft;
        let folder = Folder::new(&self.root, &table.plan.draft)?;
        let earlier = folder.manifest().await?.runs.into_iter().map(|publication| publication.tag);
        let replaces = earlier.filter(|earlier| spec.mode().overwrites() && earlier != tag).collect();
        crash::point("seal");
        Ok(Sealed { lost: lost(&folder, table).await?, replaces, warnings: Vec::new() })
    }

    async fn publish(&self, layers: &[Vec<Delivery>]) -> Result<Published> {
        for table in layers.iter().flatten() {
            let draft = &table.plan.draft;
            let folder = Folder::new(&self.root, draft)?;
            let _lock = folder.lock()?;
            let mut manifest = folder.manifest().await?;
            if manifest.has(&draft.tag) {
                continue;
            }
            // With no pending folder, this may be a late attempt at a run that was cleaned up.
            if !folder.pending.exists() || !lost(&folder, table).await?.is_empty() {
                return Ok(Published::Lost);
            }
            let replaced: Vec<_> =
                manifest.runs.extract_if(.., |earlier| table.replaces.contains(&earlier.tag)).collect();
            let mut files = files_of(table);
            if files.is_empty() && manifest.files().next().is_none() {
                files.push(write_empty(&folder, table.plan.clone()).await?);
            }
            for file in replaced.iter().flat_map(|earlier| &earlier.files) {
                folder.remove(file).await?;
            }
            crash::point("publish-poured");
            folder.reveal(&files).await?;
            crash::point("publish-swapped");
            if !files.is_empty() || !replaced.is_empty() {
                record(&mut manifest, draft, files);
                folder.write_manifest(&manifest).await?;
            }
        }
        Ok(Published::Done { warnings: Vec::new() })
    }

    async fn written(&self, draft: &Draft, delivery: Option<&Delivery>) -> Result<SourceTable> {
        super::written::table(&Folder::new(&self.root, draft)?, draft, delivery).await
    }

    async fn run_hook(&self, _hook: &Hook) -> Result<()> {
        Err(Error::invalid("a folder runs no SQL"))
    }

    async fn clean_up(&self, table: &Delivery) -> Result<()> {
        let draft = &table.plan.draft;
        let folder = Folder::new(&self.root, draft)?;
        if !folder.pending.exists() {
            return Ok(());
        }
        let _lock = folder.lock()?;
        let mut manifest = folder.manifest().await?;
        // A dropped run may have revealed files that no manifest lists.
        let mut revealed = Vec::new();
        for file in files_of(table).into_iter().filter(|_| !manifest.has(&draft.tag)) {
            if draft.is_staged() {
                folder.remove(&file).await?;
            } else if folder.is_visible(&file).await? {
                revealed.push(file);
            }
        }
        if !revealed.is_empty() {
            record(&mut manifest, draft, revealed);
            folder.write_manifest(&manifest).await?;
        }
        crash::point("clean-up");
        folder.remove_pending().await
    }

    async fn clean_up_run(&self, _run: &str) -> Result<()> {
        Ok(())
    }
}
