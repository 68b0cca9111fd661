//! Reads a table's Parquet files back. The table's relation lists them, and a file's place in that list is its key.

use std::fs::File;
use std::path::{Path, PathBuf};

use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};
use tokio::task::spawn_blocking;
use tranche_common::batch::{Batcher, Cells, source_lanes};
use tranche_common::plan::Draft;
use tranche_common::range::{Bounds, Cut, Key, KeyPart};
use tranche_common::schema::{Column, Definition};
use tranche_common::sink::Delivery;
use tranche_common::source::{Access, KeyColumn, Read, SourceTable};
use tranche_common::{Error, Result};

use super::folder::Folder;

const BATCH_BYTES: i64 = 4 << 20;

pub async fn table(folder: &Folder, draft: &Draft, delivery: Option<&Delivery>) -> Result<SourceTable> {
    let mut paths = Vec::new();
    for file in delivery.iter().flat_map(|delivery| &delivery.ranges).flat_map(|(_, progress)| &progress.files) {
        paths.push(if folder.is_pending(file).await? {
            folder.pending_path(&file.name)
        } else {
            folder.path.join(&file.name)
        });
    }
    if delivery.is_none() {
        let names = folder.visible().await?.into_iter().filter(|name| name.ends_with(".parquet"));
        paths.extend(names.map(|name| folder.path.join(name)));
    }
    let columns =
        draft.definition.columns.iter().map(|column| Column::new(&column.name, super::parquet::kind(&column.kind).0));
    let key = vec![KeyColumn { column: None, sql: "file".into(), descending: false, nullable: false }];
    Ok(SourceTable {
        definition: Definition { engine: "files".into(), columns: columns.collect(), ..Definition::default() },
        relation: serde_json::to_string(&paths)?,
        access: Access { key, ..Access::default() },
        ..SourceTable::default()
    })
}

fn within(table: &SourceTable, bounds: &Bounds) -> Result<Vec<(u64, PathBuf)>> {
    let place = |key: &Option<Key>| if let Some([KeyPart::UInt(place)]) = key.as_deref() { Some(*place) } else { None };
    let places = place(&bounds.low).unwrap_or(0) + 1..=place(&bounds.high).unwrap_or(u64::MAX);
    let paths: Vec<PathBuf> = serde_json::from_str(&table.relation)?;
    Ok((1..).zip(paths).filter(|(place, _)| places.contains(place)).collect())
}

pub fn split(table: &SourceTable, bounds: &Bounds) -> Result<Vec<Cut>> {
    let mut files = within(table, bounds)?;
    files.pop();
    let highs = files.into_iter().map(|(place, _)| Some(vec![KeyPart::UInt(place)]));
    Ok(highs.chain([None]).map(|high| Cut { high, rows: 0, again: false }).collect())
}

fn open(path: &Path) -> Result<ParquetRecordBatchReader> {
    let failed = |error| Error::data(format!("cannot read {}: {error}", path.display()));
    let file = File::open(path).map_err(|error| Error::file(format!("cannot read {}", path.display()), &error))?;
    let builder = ParquetRecordBatchReaderBuilder::try_new(file).map_err(failed)?;
    let widths = builder.metadata().row_groups().iter().map(|group| group.total_byte_size() / group.num_rows().max(1));
    let rows = (BATCH_BYTES / widths.max().unwrap_or(1).max(1)).clamp(1, 8192);
    builder.with_batch_size(rows as usize).build().map_err(failed)
}

/// A column that a file lacks reads as NULL.
pub async fn read(read: Read<'_>, out: &mut Batcher) -> Result<()> {
    let lanes: Vec<_> = source_lanes(out.lanes())
        .map(|(lane, column, _)| (lane, &read.table.definition.columns[column].name))
        .collect();
    for (_, path) in within(read.table, &read.bounds)? {
        let mut reader = open(&path)?;
        while let (Some(rows), rest) = spawn_blocking(move || (reader.next(), reader)).await? {
            let rows = rows.map_err(|error| Error::data(format!("cannot read {}: {error}", path.display())))?;
            for (lane, name) in &lanes {
                let cells = rows.column_by_name(name).map(|column| Cells::new(column)).transpose()?;
                out.push_column(*lane, rows.num_rows(), |row| {
                    cells.as_ref().map_or(tranche_common::value::Value::Null, |cells| cells.get(row))
                });
            }
            out.send_columns(rows.num_rows()).await?;
            reader = rest;
        }
    }
    Ok(())
}
