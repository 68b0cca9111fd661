//! Turns the rows of opened files into batches. A cursor counts the range's finished pieces, and the rows taken from
//! the next.

use std::io;

use tranche_common::batch::{Batcher, Block, Cells, source_lanes};
use tranche_common::schema::{Column, position_of};
use tranche_common::source::{FILE_PATH_COLUMN, Read};
use tranche_common::value::Value;
use tranche_common::{Error, Result};

use super::Files;
use super::fields::{Feed, Line};
use super::read::{GUESSED, Opened, Reading, cursor, partitions, position};
use crate::formats::columns;
use crate::formats::records::{BUFFER_BYTES, Record, Records};
use crate::storage::block_on;

const BLOCK_RECORDS: usize = 128;

impl Files {
    pub(super) fn read_rows(&self, read: &Read, out: &mut Batcher) -> Result<()> {
        let (reading, (first, skipped)) =
            (serde_json::from_str::<Reading>(&read.table.relation)?, position(&read.bounds));
        let columns = &read.table.definition.columns;
        let feeds = source_lanes(out.lanes()).map(|(lane, place, keys)| Feed {
            lane,
            place,
            column: &columns[place],
            wanted: keys.wanted().clone(),
            keeps_guess: columns[place].type_name == GUESSED && keys.cast.is_none(),
            date_format: &reading.keys.date_format,
        });
        let feeds = feeds.collect();
        let mut rows = Rows { files: self, reading: &reading, columns, feeds, out, piece: first, taken: 0, skipped };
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
    feeds: Vec<Feed<'a>>,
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
            for &Feed { lane, place: column, .. } in &self.feeds {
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
        mut reader: Box<dyn Records + '_>,
        constants: &[Option<String>],
    ) -> Result<()> {
        let (mut records, mut places, mut fields) = (vec![Record::default(); BLOCK_RECORDS], Vec::new(), Vec::new());
        let filled = self.feeds.iter().filter_map(|feed| constants[feed.place].as_ref());
        let overhead = 4 * self.columns.len() + filled.map(String::len).sum::<usize>();
        loop {
            let (count, block) =
                self.gather(&mut *reader, &mut records, overhead).map_err(self.files.cannot("read", path))?;
            for name in reader.names()[places.len()..].iter().filter(|_| count > 0) {
                places.push(self.column_of(path, name)?);
            }
            let mut lines = Line::all(&records[..count], &places, self.columns.len(), &mut fields);
            for (index, feed) in self.feeds.iter().enumerate() {
                feed.push(&mut lines, (path, constants[feed.place].as_deref()), index == 0, self.out);
            }
            // Each record would in time keep the room of the longest row.
            records[1..]
                .iter_mut()
                .filter(|record| record.data.capacity() > BUFFER_BYTES)
                .for_each(|record| *record = Record::default());
            match block {
                Some(Block { fills_batch: true, .. }) => self.send()?,
                Some(_) => {}
                None => return Ok(()),
            }
        }
    }

    /// Reads into the first of `records`, and gives their number. With no block, the file has ended.
    /// A row takes `overhead` bytes beside its fields.
    fn gather(
        &mut self,
        reader: &mut dyn Records,
        records: &mut [Record],
        overhead: usize,
    ) -> io::Result<(usize, Option<Block>)> {
        let (mut count, mut block) = (0, Block::default());
        while reader.next(&mut records[count])? {
            self.taken += 1;
            if self.taken <= self.skipped {
                continue;
            }
            let is_full = block.end_row(records[count].bytes() + overhead, self.out);
            count += 1;
            if is_full || count == records.len() {
                return Ok((count, Some(block)));
            }
        }
        Ok((count, None))
    }
}
