//! A store of files as a sink.

use std::sync::Arc;

use async_trait::async_trait;
use tokio::task::block_in_place;
use tranche_common::job::ModeExt;
use tranche_common::plan::{Draft, TablePlan, Target, TargetColumn};
use tranche_common::range::{PendingFile, Piece, Progress, RangeId};
use tranche_common::schema::{Column, Definition};
use tranche_common::sink::{Abilities, Attempt, Delivery, Hook, Published, Sealed, Sink, Writer};
use tranche_common::source::SourceTable;
use tranche_common::{Error, Result, crash};
use tranche_proto::{Format, Mode};

use super::find::piece;
use super::folder::Folder;
use super::inspect::by_files;
use super::manifest::{Manifest, Publication};
use super::read::Reading;
use super::receive::Receiver;
use super::writer::{FileWriter, Shape};
use super::{Files, merge};
use crate::formats::encode::Style;
use crate::formats::format_of;
use crate::storage::{file_name, join};

/// Small enough for a batch to stay in the processor's cache between reader and encoder.
const BATCH_ROWS: u64 = 8192;
/// With `files`, a checkpoint comes after about half as many small ones.
const BATCH_CHUNKS: u64 = 256;

fn files_of(table: &Delivery) -> Vec<PendingFile> {
    table.ranges.iter().flat_map(|(_, progress)| progress.files.clone()).collect()
}

fn record(manifest: &mut Manifest, draft: &Draft, files: Vec<PendingFile>) {
    let Draft { run, job, tag, .. } = draft.clone();
    manifest.runs.push(Publication { run, job, tag, from: draft.spec.from_label.clone(), files });
}

fn style(draft: &Draft) -> Result<Style> {
    Style::of(&draft.spec.settings.write_as.clone().unwrap_or_default())
}

/// In `insert_direct` a file is the readers' from its checkpoint on, and they may have moved it away.
fn lost(folder: &Folder, table: &Delivery) -> Result<Vec<RangeId>> {
    let mut lost = Vec::new();
    for (range, progress) in table.ranges.iter().filter(|_| table.plan.draft.is_staged()) {
        for file in &progress.files {
            lost.extend(folder.find(file)?.is_none().then_some(*range));
        }
    }
    lost.dedup();
    Ok(lost)
}

fn design(folder: &Folder, draft: &Draft) -> Result<Target> {
    let (style, copies_bytes) = (style(draft)?, draft.spec.files.is_some());
    let mut target = Target { batch_rows: if copies_bytes { BATCH_CHUNKS } else { BATCH_ROWS }, ..Target::default() };
    for (feed, column) in draft.definition.columns.iter().enumerate() {
        let (kind, as_text) = style.kind(&column.kind);
        if as_text {
            let type_name = if column.type_name.is_empty() { &column.kind.to_string() } else { &column.type_name };
            target
                .warnings
                .push(format!("{:?} has no {type_name}, so `{}` arrives as text", style.format, column.name));
        }
        let is_word = |name: &str| {
            name.chars().all(|sign| sign.is_ascii_alphanumeric() || sign == '_')
                && !name.starts_with(|sign: char| sign.is_ascii_digit())
        };
        if style.format == Format::Avro && !is_word(&column.name) {
            return Err(Error::invalid(format!(
                "Avro takes no name like `{}`. Use `rename` or `names: snake`",
                column.name
            )));
        }
        // `invalidDates` may change between attempts, and all files must agree.
        let nullable = column.nullable || kind.is_dated();
        target.ddl.extend(
            (!copies_bytes).then(|| format!("{} {kind}{}", column.name, if nullable { "" } else { " not null" })),
        );
        target.columns.push(TargetColumn {
            feed,
            name: column.name.clone(),
            type_name: kind.to_string(),
            kind,
            nullable,
        });
    }
    if !copies_bytes {
        Shape::of(&draft.spec, &target.columns)?;
        let manifest = folder.manifest()?;
        let is_empty_file = |name: &str| manifest.files().any(|file| file.name == name && file.rows == 0);
        target.holds_rows = !folder.visible()?.iter().all(|entry| is_empty_file(file_name(&entry.path)));
        target.knows_job = manifest.runs.iter().any(|earlier| earlier.job == draft.job);
        target.place = folder.files.label(&folder.path);
    }
    Ok(target)
}

/// False: files were lost.
fn publish(folder: &Folder, table: &Delivery) -> Result<bool> {
    let (draft, _lock) = (&table.plan.draft, folder.lock()?);
    let mut manifest = folder.manifest()?;
    if manifest.has(&draft.tag) {
        return Ok(true);
    }
    // With no pending folder, this may be a late attempt at a run that was cleaned up.
    if !folder.is_open()? || !lost(folder, table)?.is_empty() {
        return Ok(false);
    }
    let replaced: Vec<_> = manifest.runs.extract_if(.., |earlier| table.replaces.contains(&earlier.tag)).collect();
    let mut files = files_of(table);
    if if files.is_empty() { manifest.files().next().is_none() } else { draft.spec.is_single_file() } {
        files = vec![merge::merge(folder, &table.plan, &files)?];
    }
    replaced.iter().flat_map(|earlier| &earlier.files).try_for_each(|file| folder.remove(file))?;
    crash::point("publish-poured");
    folder.reveal(&files)?;
    crash::point("publish-swapped");
    if !files.is_empty() || !replaced.is_empty() {
        record(&mut manifest, draft, files);
        folder.write_manifest(&manifest)?;
    }
    Ok(true)
}

/// A dropped run may have revealed files that no manifest lists.
fn settle(folder: &Folder, table: &Delivery) -> Result<()> {
    let (plan, _lock) = (&table.plan, folder.lock()?);
    let (mut manifest, mut revealed) = (folder.manifest()?, Vec::new());
    if manifest.has(&plan.draft.tag) {
        return Ok(());
    }
    folder.remove(&PendingFile {
        name: merge::name(plan, &Shape::of(plan.spec(), &plan.target.columns)?),
        rows: 0,
        bytes: 0,
    })?;
    for file in files_of(table) {
        if plan.draft.is_staged() {
            folder.remove(&file)?;
        } else if folder.find_visible(&file)?.is_some() {
            revealed.push(file);
        }
    }
    if revealed.is_empty() {
        return Ok(());
    }
    record(&mut manifest, &plan.draft, revealed);
    folder.write_manifest(&manifest)
}

fn written(folder: &Folder, draft: &Draft, delivery: Option<&Delivery>) -> Result<SourceTable> {
    if draft.spec.files.is_some() {
        return Err(Error::invalid("`files` are compared as they are copied. Run the job with `verify: content`"));
    }
    let (style, mut pieces) = (style(draft)?, Vec::new());
    for file in delivery.map(files_of).unwrap_or_default() {
        let found = folder.find(&file)?.map(|found| piece(found, file.rows));
        pieces.extend(found.map(|found| Piece { shown_as: Some(join(&folder.path, &file.name)), ..found }));
    }
    if delivery.is_none() {
        let found = folder
            .files
            .find(&folder.path, false)?
            .files
            .into_iter()
            .filter(|file| format_of(&file.path) == Some(style.format));
        pieces.extend(found.map(|file| piece(file, 0)));
    }
    let columns = draft.definition.columns.iter().map(|column| Column::new(&column.name, style.kind(&column.kind).0));
    Ok(SourceTable {
        definition: Definition { engine: "files".into(), columns: columns.collect(), ..Definition::default() },
        relation: serde_json::to_string(&Reading { ignores_new: true, ..Reading::default() })?,
        access: by_files(),
        pieces,
        ..SourceTable::default()
    })
}

#[async_trait]
impl Sink for Files {
    async fn probe(&self) -> Result<Abilities> {
        let nearest =
            self.address.local_path().and_then(|path| path.ancestors().find(|path| path.exists() || path.is_symlink()));
        if let Some(file) = self
            .only
            .as_ref()
            .map(|name| self.label(name))
            .or(nearest.filter(|path| !path.is_dir()).map(|path| path.display().to_string()))
        {
            return Err(Error::invalid(format!("{file} is not a folder"))
                .advise("Choose a folder, or give a SQLite file as sqlite://PATH"));
        }
        // A listing shows a wrong login or a missing bucket, and this folder is empty.
        block_in_place(|| self.storage.list("_tranche_probe")).map_err(self.cannot("reach", ""))?;
        let modes = vec![Mode::Insert, Mode::InsertDirect, Mode::TruncateInsert, Mode::Replace];
        Ok(Abilities { engine: "files".into(), modes, files: true, ..Abilities::default() })
    }

    async fn design(&self, draft: &Draft) -> Result<Target> {
        block_in_place(|| design(&Folder::new(self, draft)?, draft))
    }

    async fn prepare(&self, plan: &TablePlan, _resumed: bool) -> Result<Target> {
        block_in_place(|| Folder::new(self, &plan.draft)?.create())?;
        crash::point("prepare");
        Ok(plan.target.clone())
    }

    async fn open(&self, plan: Arc<TablePlan>, attempt: Attempt) -> Result<(Box<dyn Writer>, Progress)> {
        let folder = Folder::new(self, &plan.draft)?;
        let writer: Box<dyn Writer> = match plan.spec().files {
            Some(_) => Box::new(Receiver::new(folder, plan)),
            None => Box::new(FileWriter::new(folder, plan, &attempt)?),
        };
        Ok((writer, attempt.checkpoint))
    }

    async fn seal(&self, table: &Delivery) -> Result<Sealed> {
        let (Draft { tag, spec, .. }, folder) = (&table.plan.draft, Folder::new(self, &table.plan.draft)?);
        let earlier = if spec.mode().overwrites() { block_in_place(|| folder.manifest())?.runs } else { Vec::new() };
        let replaces =
            earlier.into_iter().map(|publication| publication.tag).filter(|earlier| earlier != tag).collect();
        crash::point("seal");
        Ok(Sealed { lost: block_in_place(|| lost(&folder, table))?, replaces, warnings: Vec::new() })
    }

    async fn publish(&self, layers: &[Vec<Delivery>]) -> Result<Published> {
        for table in layers.iter().flatten().filter(|table| table.plan.spec().files.is_none()) {
            if !block_in_place(|| publish(&Folder::new(self, &table.plan.draft)?, table))? {
                return Ok(Published::Lost);
            }
        }
        Ok(Published::Done { warnings: Vec::new() })
    }

    async fn written(&self, draft: &Draft, delivery: Option<&Delivery>) -> Result<SourceTable> {
        block_in_place(|| written(&Folder::new(self, draft)?, draft, delivery))
    }

    async fn run_hook(&self, _hook: &Hook) -> Result<()> {
        Err(Error::invalid("a folder runs no SQL"))
    }

    async fn clean_up(&self, table: &Delivery) -> Result<()> {
        let folder = Folder::new(self, &table.plan.draft)?;
        block_in_place(|| {
            if table.plan.spec().files.is_none() && folder.is_open()? {
                settle(&folder, table)?;
            }
            crash::point("clean-up");
            folder.remove_pending()
        })
    }

    async fn clean_up_run(&self, _run: &str) -> Result<()> {
        Ok(())
    }
}
