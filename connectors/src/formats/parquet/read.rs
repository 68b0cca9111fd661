//! Opens a file, or some of its row groups, for reading.

use std::fs::File;
use std::io::Read;
use std::ops::Range;

use parquet::arrow::arrow_reader::{ArrowReaderMetadata, ArrowReaderOptions};
use parquet::arrow::arrow_reader::{ParquetRecordBatchReader, ParquetRecordBatchReaderBuilder};

use super::Result;
use crate::storage::Storage;

const BATCH_BYTES: i64 = 4 << 20;
const LARGEST_FOOTER: u64 = 256 << 20;

pub fn footer_of(file: &File) -> Result<ArrowReaderMetadata> {
    Ok(ArrowReaderMetadata::load(file, ArrowReaderOptions::new().with_skip_arrow_metadata(true))?)
}

/// Fetches no more of the file than that.
pub fn footer(storage: &dyn Storage, path: &str, bytes: u64) -> Result<ArrowReaderMetadata> {
    let mut tail = [0; 8];
    storage.read(path, bytes.saturating_sub(8))?.read_exact(&mut tail)?;
    let [a, b, c, d, b'P', b'A', b'R', b'1'] = tail else {
        return Err("it does not end as a Parquet file does".into());
    };
    let length = Some(u64::from(u32::from_le_bytes([a, b, c, d])))
        .filter(|length| *length <= LARGEST_FOOTER)
        .ok_or("its footer is larger than 256 MiB")?;
    footer_of(&storage.seekable(path, bytes, std::slice::from_ref(&(bytes.saturating_sub(length + 8)..bytes)))?)
}

/// Where these row groups lie in the file.
pub fn span(footer: &ArrowReaderMetadata, groups: Range<usize>) -> Range<u64> {
    let chunks =
        || footer.metadata().row_groups().iter().take(groups.end).skip(groups.start).flat_map(|group| group.columns());
    let spans = || chunks().map(|chunk| chunk.byte_range());
    spans().map(|(start, _)| start).min().unwrap_or(0)..spans().map(|(start, length)| start + length).max().unwrap_or(0)
}

pub fn reader(file: File, footer: ArrowReaderMetadata, groups: Range<usize>) -> Result<ParquetRecordBatchReader> {
    let widths = footer.metadata().row_groups().iter().map(|group| group.total_byte_size() / group.num_rows().max(1));
    let rows = (BATCH_BYTES / widths.max().unwrap_or(1).max(1)).clamp(1, 8192);
    let groups = (groups.start..groups.end.min(footer.metadata().num_row_groups())).collect();
    Ok(ParquetRecordBatchReaderBuilder::new_with_metadata(file, footer)
        .with_row_groups(groups)
        .with_batch_size(rows as usize)
        .build()?)
}
