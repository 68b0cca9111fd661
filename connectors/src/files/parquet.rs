//! Writes one Parquet file. These calls block.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::path::PathBuf;

use arrow_array::{Array, RecordBatch};
use arrow_schema::{DataType, SchemaRef};
use parquet::arrow::ArrowWriter;
use parquet::arrow::arrow_writer::ArrowWriterOptions;
use parquet::basic::{Compression as Codec, GzipLevel, ZstdLevel};
use parquet::errors::ParquetError;
use parquet::file::properties::{EnabledStatistics, WriterProperties};
use tranche_common::batch::Cells;
use tranche_common::kind::Kind;
use tranche_common::plan::TablePlan;
use tranche_common::{Error, Result};
use tranche_proto::Compression;

/// A row group is held in memory until it is full, so these bound the memory of one copy.
const GROUP_ROWS: usize = 128 << 10;
const GROUP_BYTES: usize = 24 << 20;
const DICTIONARY_SAMPLE: usize = 1024;

/// The kind in which Parquet holds a value, and whether that is text for want of a better one.
pub fn kind(source: &Kind) -> (Kind, bool) {
    match source {
        Kind::Interval | Kind::Duration { .. } | Kind::Verbatim => (Kind::TEXT, true),
        Kind::Text { .. } => (Kind::TEXT, false),
        Kind::Binary { .. } => (Kind::BINARY, false),
        Kind::List(element) => {
            let (element, as_text) = kind(element);
            (Kind::List(element.into()), as_text)
        }
        other => (other.clone(), false),
    }
}

pub struct ParquetFile {
    path: PathBuf,
    schema: SchemaRef,
    writer: ArrowWriter<File>,
}

impl ParquetFile {
    /// `sample` shows which columns repeat their values.
    pub fn create(path: PathBuf, plan: &TablePlan, sample: &RecordBatch) -> Result<Self> {
        let compression = plan.spec().settings.write_as.as_ref().map(|write_as| write_as.compression());
        let mut properties = WriterProperties::builder()
            .set_created_by(concat!("tranche version ", env!("CARGO_PKG_VERSION")).into())
            .set_max_row_group_row_count(Some(GROUP_ROWS))
            .set_max_row_group_bytes(Some(GROUP_BYTES))
            .set_statistics_enabled(EnabledStatistics::Chunk)
            .set_compression(match compression.unwrap_or_default() {
                Compression::Unspecified | Compression::Snappy => Codec::SNAPPY,
                Compression::Zstd => Codec::ZSTD(ZstdLevel::default()),
                Compression::Gzip => Codec::GZIP(GzipLevel::default()),
                Compression::Lz4 => Codec::LZ4_RAW,
                Compression::None => Codec::UNCOMPRESSED,
            });
        for (column, values) in plan.target.columns.iter().zip(sample.columns()) {
            if !repeats(values)? {
                properties = properties.set_column_dictionary_enabled(vec![column.name.clone()].into(), false);
            }
        }
        let file = File::create_new(&path)
            .map_err(|error| Error::file(format!("cannot create {}", path.display()), &error))?;
        // Parquet's own types say it all, and older readers stumble over Arrow's newer ones.
        let options = ArrowWriterOptions::new().with_properties(properties.build()).with_skip_arrow_metadata(true);
        let schema = plan.target.schema();
        let writer =
            ArrowWriter::try_new_with_options(file, schema.clone(), options).map_err(|error| failed(&path, error))?;
        Ok(Self { path, schema, writer })
    }

    pub fn write(&mut self, rows: &RecordBatch) -> Result<()> {
        let rows = RecordBatch::try_new(self.schema.clone(), rows.columns().to_vec())?;
        self.writer.write(&rows).map_err(|error| failed(&self.path, error))
    }

    pub fn bytes(&self) -> usize {
        self.writer.bytes_written() + self.writer.in_progress_size()
    }

    /// Syncs the file, and gives the rows that its footer counts and its size.
    pub fn finish(mut self) -> Result<(u64, u64)> {
        let footer = self.writer.finish().map_err(|error| failed(&self.path, error))?;
        let file = self.writer.inner();
        let size = file.sync_all().and_then(|()| file.metadata()).map_err(|error| failed(&self.path, error.into()))?;
        Ok((footer.file_metadata().num_rows() as u64, size.len()))
    }
}

/// A dictionary of mostly distinct values costs time and saves no room.
fn repeats(values: &dyn Array) -> Result<bool> {
    if matches!(values.data_type(), DataType::List(_)) {
        return Ok(true);
    }
    let (cells, rows) = (Cells::new(values)?, values.len().min(DICTIONARY_SAMPLE));
    let distinct: HashSet<_> = (0..rows).map(|row| xxhash_rust::xxh3::xxh3_64(&cells.get(row).to_bytes())).collect();
    Ok(distinct.len() * 10 < rows * 9)
}

fn failed(path: &std::path::Path, error: ParquetError) -> Error {
    let what = format!("cannot write {}", path.display());
    match &error {
        ParquetError::External(cause) => cause.downcast_ref::<io::Error>().map(|cause| Error::file(&what, cause)),
        _ => None,
    }
    .unwrap_or_else(|| Error::failed(format!("{what}: {error}")))
}
