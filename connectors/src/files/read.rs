//! Reads files as rows. A cursor counts the range's finished pieces, and the rows taken from the next.

use std::io::{self, BufReader, Read as _, Seek};

use arrow_array::RecordBatch;
use arrow_schema::{ArrowError, SchemaRef};
use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};
use tranche_common::batch::{Batcher, Cells, source_lanes};
use tranche_common::kind::Kind;
use tranche_common::range::{Bounds, Key, KeyPart, Piece};
use tranche_common::schema::{Column, position_of};
use tranche_common::source::{FILE_PATH_COLUMN, Read};
use tranche_common::value::{Value, time};
use tranche_common::{Error, Result};
use tranche_proto::{Format, ReadAs};

use super::Files;
use crate::formats::packing::{Bounded, archive_stem, compression_of, each_entry, most_unpacked, unpacked};
use crate::formats::records::{self, Record, Records, Token};
use crate::formats::{columns, format_of, infer, parquet};
use crate::storage::block_on;
use crate::storage::{file_name, parent};

/// The type's name of a column whose kind was guessed from a sample.
pub const GUESSED: &str = "guessed";
pub const NULL_PARTITION: &str = "__HIVE_DEFAULT_PARTITION__";

/// A table's notes on how its files are read.
#[derive(Default, Serialize, Deserialize)]
pub struct Reading {
    pub keys: ReadAs,
    pub ignores_new: bool,
    pub range_rows: Option<u64>,
}

impl Reading {
    pub fn format(&self, path: &str) -> Option<Format> {
        Some(self.keys.r#type())
            .filter(|format| *format != Format::Unspecified)
            .or_else(|| format_of(path.trim_end_matches(".pending")))
    }
}

pub enum Opened<'a> {
    Records(Box<dyn Records + 'a>),
    Batches(SchemaRef, Box<dyn Iterator<Item = Result<RecordBatch, ArrowError>> + 'a>),
}

/// The `NAME=VALUE` folders on a path.
pub fn partitions(path: &str) -> Vec<(String, Option<String>)> {
    let decode = |text| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let pairs = parent(path).split('/').filter_map(|folder| folder.split_once('='));
    pairs.map(|(name, value)| (decode(name), (value != NULL_PARTITION).then(|| decode(value)))).collect()
}

pub fn position(bounds: &Bounds) -> (usize, u64) {
    match bounds.low.as_deref() {
        Some(&[KeyPart::UInt(pieces), KeyPart::UInt(rows)]) => (pieces as usize, rows),
        _ => (0, 0),
    }
}

pub fn cursor(pieces: usize, rows: u64) -> Option<Key> {
    Some(vec![KeyPart::UInt(pieces as u64), KeyPart::UInt(rows)])
}

/// Tranche wrote it.
pub fn is_own(path: &str) -> bool {
    let tag = file_name(path).trim_start_matches('_').strip_prefix("part-").and_then(|rest| rest.split_once('-'));
    tag.is_some_and(|(tag, _)| tag.len() == 16 && u64::from_str_radix(tag, 16).is_ok())
}

fn open_stream<'a>(
    path: &str,
    stream: impl io::Read + 'a,
    bytes: u64,
    reading: &Reading,
) -> Result<Opened<'a>, Box<dyn std::error::Error>> {
    let unknown = || io::Error::other(Error::invalid("its extension names no format. Give one, such as `readAs: csv`"));
    let format = reading.format(path).ok_or_else(unknown)?;
    let stream = unpacked(stream, compression_of(path.trim_end_matches(".pending")).1)?;
    Ok(match format {
        Format::Avro => {
            let reader =
                arrow_avro::reader::ReaderBuilder::new().with_batch_size(1024).build(BufReader::new(stream))?;
            Opened::Batches(reader.schema(), Box::new(reader))
        }
        Format::Parquet => {
            let mut file = tempfile::tempfile()?;
            io::copy(&mut Bounded(stream, &mut most_unpacked(bytes)), &mut file)?;
            file.rewind()?;
            let footer = parquet::footer_of(&file)?;
            Opened::Batches(footer.schema().clone(), Box::new(parquet::reader(file, footer, 0..usize::MAX)?))
        }
        _ => Opened::Records(records::open(stream, format, &reading.keys, is_own(path))?),
    })
}

impl Files {
    fn open_piece(
        &self,
        piece: &Piece,
        reading: &Reading,
        wants_rows: bool,
    ) -> Result<Opened<'static>, Box<dyn std::error::Error>> {
        let Piece { path, bytes, groups, lines, .. } = piece;
        if lines.is_some() {
            return Ok(Opened::Records(Box::new(self.open_csv(piece, reading)?)));
        }
        if reading.format(path) != Some(Format::Parquet) || compression_of(path).0 != path {
            return open_stream(path, self.storage.read(path, 0)?.take(*bytes), *bytes, reading);
        }
        let footer = parquet::footer(&*self.storage, path, *bytes)?;
        let groups = groups.map_or(0..if wants_rows { usize::MAX } else { 0 }, |(first, end)| first..end);
        let file = self.storage.seekable(path, *bytes, &[parquet::span(&footer, groups.clone())])?;
        Ok(Opened::Batches(footer.schema().clone(), Box::new(parquet::reader(file, footer, groups)?)))
    }

    /// Opens the piece, or each file of data in it if it is an archive, until `take` says no more.
    pub(super) fn each_opened(
        &self,
        piece: &Piece,
        reading: &Reading,
        wants_rows: bool,
        mut take: impl FnMut(&str, Opened) -> Result<bool>,
    ) -> Result<()> {
        if archive_stem(&piece.path).is_none() {
            return take(
                piece.shown_as.as_ref().unwrap_or(&piece.path),
                self.open_piece(piece, reading, wants_rows).map_err(self.cannot("read", &piece.path))?,
            )
            .map(drop);
        }
        each_entry(&*self.storage, (&piece.path, piece.bytes), |name, _, entry| {
            let path = format!("{}/{name}", piece.path);
            let is_hidden = name.split('/').any(|part| part != "." && part.starts_with(['_', '.']));
            if is_hidden || reading.format(name).is_none() {
                return Ok(true);
            }
            take(&path, open_stream(&path, entry, piece.bytes, reading).map_err(self.cannot("read", &path))?)
        })
    }

    pub(super) fn read_rows(&self, read: &Read, out: &mut Batcher) -> Result<()> {
        let (reading, (first, skipped)) = (serde_json::from_str(&read.table.relation)?, position(&read.bounds));
        let columns = &read.table.definition.columns;
        let lanes = source_lanes(out.lanes())
            .map(|(lane, column, keys)| {
                let keeps_guess = columns[column].type_name == GUESSED && keys.cast.is_none();
                (lane, column, keys.wanted().clone(), keeps_guess)
            })
            .collect();
        let mut rows = Rows { files: self, reading: &reading, columns, lanes, out, piece: first, taken: 0, skipped };
        for piece in read.bounds.pieces.iter().skip(first) {
            self.check_unchanged(piece)?;
            let outcome =
                self.each_opened(piece, &reading, true, |path, opened| rows.take(path, opened).map(|()| true));
            // A file that changed explains whatever went wrong in reading it.
            self.check_unchanged(piece).and(outcome)?;
            (rows.piece, rows.taken, rows.skipped) = (rows.piece + 1, 0, 0);
        }
        rows.send()
    }
}

struct Rows<'a> {
    files: &'a Files,
    reading: &'a Reading,
    columns: &'a [Column],
    /// Each with its column, the kind that it wants, and whether the column's kind was guessed and is not cast.
    lanes: Vec<(usize, usize, Kind, bool)>,
    out: &'a mut Batcher,
    piece: usize,
    taken: u64,
    /// Rows of this piece that an earlier attempt has committed.
    skipped: u64,
}

impl Rows<'_> {
    fn send(&mut self) -> Result<()> {
        block_on(self.out.send(cursor(self.piece, self.taken)))
    }

    /// The table's column for a file's. One that the sample did not show is never dropped unasked.
    fn column_of(&self, path: &str, name: &str) -> Result<Option<usize>> {
        let found = position_of(name, self.columns.iter().map(|column| column.name.as_str()));
        let unseen = || {
            Error::data(format!("{path} has `{name}`, which the rows and files that were sampled lack")).advise(
                "Start again with `--restart` and a larger `sampleRows` in `readAs`, or with `newColumns: ignore`",
            )
        };
        if found.is_none() && !self.reading.ignores_new { Err(unseen()) } else { Ok(found) }
    }

    /// For each column, what the path says of it.
    fn constants(&self, path: &str) -> Vec<Option<String>> {
        let partitions = partitions(path);
        let constant = |column: &Column| match &*column.name {
            FILE_PATH_COLUMN => Some(path.to_owned()),
            name => partitions.iter().find(|(key, _)| key.eq_ignore_ascii_case(name))?.1.clone(),
        };
        self.columns.iter().map(constant).collect()
    }

    fn take(&mut self, path: &str, opened: Opened) -> Result<()> {
        let constants = self.constants(path);
        let (schema, batches) = match opened {
            Opened::Records(records) => return self.take_records(path, records, &constants),
            Opened::Batches(schema, batches) => (schema, batches),
        };
        let places =
            schema.fields().iter().map(|field| self.column_of(path, field.name())).collect::<Result<Vec<_>>>()?;
        self.send()?;
        for batch in batches {
            let batch = batch.map_err(self.files.cannot("read", path))?;
            let passed = self.skipped.saturating_sub(self.taken).min(batch.num_rows() as u64) as usize;
            self.taken += batch.num_rows() as u64;
            let batch = batch.slice(passed, batch.num_rows() - passed);
            for &(lane, column, ..) in &self.lanes {
                let array = places
                    .iter()
                    .position(|place| *place == Some(column))
                    .map(|index| columns::readable(schema.field(index), batch.column(index)));
                let array = array
                    .transpose()
                    .map_err(|error| error.context(format!("{path}, column `{}`", self.columns[column].name)))?;
                let (cells, constant) = (
                    array.as_deref().map(Cells::new).transpose()?,
                    constants[column].as_deref().map_or(Value::Null, Value::text),
                );
                self.out.push_column(lane, batch.num_rows(), |row| {
                    cells.as_ref().map_or_else(|| constant.clone(), |cells| cells.get(row))
                });
            }
            if self.out.end_rows(batch.num_rows(), batch.get_array_memory_size()) {
                self.send()?;
            }
        }
        Ok(())
    }

    fn take_records(
        &mut self,
        path: &str,
        mut records: Box<dyn Records + '_>,
        constants: &[Option<String>],
    ) -> Result<()> {
        let (mut record, mut places, mut fields) = (Record::default(), Vec::new(), vec![None; self.columns.len()]);
        while records.next(&mut record).map_err(self.files.cannot("read", path))? {
            self.taken += 1;
            if self.taken <= self.skipped {
                continue;
            }
            for name in &records.names()[places.len()..] {
                places.push(self.column_of(path, name)?);
            }
            fields.fill(None);
            for (field, (index, ..)) in record.fields.iter().enumerate().filter(|_| record.flaw.is_none()) {
                places[*index].into_iter().for_each(|column| fields[column] = Some(field));
            }
            let mut bytes = 0;
            for (index, (lane, column, wanted, keeps_guess)) in self.lanes.iter().enumerate() {
                let field = fields[*column]
                    .map(|field| &record.fields[field])
                    .map(|(_, token, span)| (&record.data[span.clone()], *token));
                match (&record.flaw, field.or(constants[*column].as_ref().map(|text| (text.as_bytes(), Token::Bare)))) {
                    (Some(flaw), _) if index == 0 => self.out.refuse(
                        *lane,
                        String::from_utf8_lossy(&record.data).into(),
                        format!("(in {path}) {flaw}"),
                    ),
                    (Some(_), _) | (_, None) => self.out.push(*lane, &Value::Null),
                    (_, Some((text, token))) => {
                        bytes += text.len() + 4;
                        if self.reading.keys.date_format.is_empty() && try_push(text, token, wanted, *lane, self.out) {
                            continue;
                        }
                        match value(
                            text,
                            token,
                            &self.columns[*column],
                            (wanted, *keeps_guess),
                            &self.reading.keys.date_format,
                        ) {
                            Some(value) => self.out.push(*lane, &value),
                            None => {
                                let Column { name, kind, .. } = &self.columns[*column];
                                let reason = format!(
                                    "(line {} of {path}) is no {kind}, as the sampled ones are. Start again with `--restart` and `cast: {{{name}: text}}`",
                                    record.line
                                );
                                self.out.refuse(*lane, String::from_utf8_lossy(text).into(), reason);
                            }
                        }
                    }
                }
            }
            if self.out.end_row(bytes) {
                self.send()?;
            }
        }
        Ok(())
    }
}

/// Pushes the commonest values by the shortest way. False: the value needs [`value`].
#[inline(always)]
fn try_push(text: &[u8], token: Token, wanted: &Kind, lane: usize, out: &mut Batcher) -> bool {
    match wanted {
        Kind::Text { .. } => out.try_push(lane, Value::Text(text.into())),
        Kind::Int { .. } | Kind::Decimal { .. } if token != Token::Quoted => match infer::small_number(text) {
            Some((digits, 0)) => out.try_push(lane, Value::Int(digits)),
            Some((digits, scale)) => out.try_push(lane, Value::Decimal(digits, scale)),
            None => false,
        },
        Kind::Date => time::plain_date(text).is_some_and(|days| out.try_push(lane, Value::Date(days))),
        _ => false,
    }
}

/// `None`: it is unlike the values from which the column's kind was guessed.
#[inline]
fn value<'a>(
    text: &'a [u8],
    token: Token,
    column: &Column,
    (wanted, keeps_guess): (&Kind, bool),
    date_format: &str,
) -> Option<Value<'a>> {
    let as_text = || Value::Text(text.into());
    Some(match wanted {
        Kind::Json
            if token == Token::Quoted
                || token == Token::Bare && column.type_name == GUESSED && column.kind.is_dated() =>
        {
            Value::Text(serde_json::to_vec(&String::from_utf8_lossy(text)).ok()?.into())
        }
        Kind::Text { .. } | Kind::Verbatim | Kind::Json | Kind::Native => as_text(),
        Kind::Binary { .. } => text
            .strip_prefix(b"\\x")
            .and_then(|digits| hex::decode(digits).ok())
            .map_or_else(as_text, |bytes| Value::Bytes(bytes.into())),
        _ if keeps_guess => infer::plain(text, token, date_format)?,
        _ if wanted.is_dated() => infer::plain(text, token, date_format).unwrap_or_else(as_text),
        _ => as_text(),
    })
}
