//! Gathers a reader's values into Arrow batches, in the kinds that the sink asked for.

mod builder;
mod cells;

use std::sync::Arc;

use arrow_array::RecordBatch;
use arrow_schema::Schema;
pub use builder::{Builder, Run};
pub use cells::Cells;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

use crate::kind::Kind;
use crate::range::Key;
use crate::value::{Rounding, Value};
use crate::{Error, Result};

/// A batch is sent once the rows read for it took this much on the wire, which bounds every queue in bytes.
const BATCH_BYTES: usize = 4 << 20;

/// A reader that takes rows lane by lane gathers about this much of them, which stays in the processor's cache.
const BLOCK_BYTES: usize = 32 << 10;

/// The rows that a reader gathers for [`Batcher::push_next`].
#[derive(Default)]
pub struct Block {
    bytes: usize,
    /// The batch must be sent once they are pushed.
    pub fills_batch: bool,
}

impl Block {
    /// Calls [`Batcher::end_row`]. True: the block takes no more rows.
    #[inline]
    pub fn end_row(&mut self, bytes: usize, out: &mut Batcher) -> bool {
        (self.bytes, self.fills_batch) = (self.bytes + bytes, out.end_row(bytes));
        self.fills_batch || self.bytes >= BLOCK_BYTES
    }
}

/// One column of the batches: where its values come from and what they must become.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Lane {
    pub origin: Origin,
    /// The name to use in messages.
    pub name: String,
    pub cast: Option<Kind>,
    pub kind: Kind,
    pub nullable: bool,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Origin {
    /// The source's column at this index.
    Column(usize),
    Constant(String),
    /// The table that the source's embeds at this index.
    Embedded(usize),
}

impl Lane {
    /// The kind that the source's value is first turned into.
    pub fn wanted(&self) -> &Kind {
        self.cast.as_ref().unwrap_or(&self.kind)
    }
}

/// The lanes that a reader fills: their index, their source column and the lane itself.
pub fn source_lanes(lanes: &[Lane]) -> impl Iterator<Item = (usize, usize, &Lane)> {
    lanes.iter().enumerate().filter_map(|(index, lane)| match lane.origin {
        Origin::Column(column) => Some((index, column, lane)),
        Origin::Constant(_) | Origin::Embedded(_) => None,
    })
}

pub fn schema_of(lanes: &[Lane]) -> Arc<Schema> {
    Arc::new(Schema::new(lanes.iter().map(|lane| lane.kind.field(&lane.name, true)).collect::<Vec<_>>()))
}

/// A value that cannot arrive as it is. Its place in the batch holds NULL.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Misfit {
    pub row: usize,
    pub lane: usize,
    pub value: String,
    /// The cause and the way out.
    pub reason: String,
}

pub struct Batch {
    pub rows: RecordBatch,
    pub misfits: Vec<Misfit>,
    /// Where to go on after these rows. `None`: there is no such place before the range's end.
    pub cursor: Option<Key>,
    pub bytes: u64,
    /// The sum of the rows' fingerprints, for a table that is read by position.
    pub fingerprint: u64,
}

/// A reader pushes one value to each lane that has a source column, then ends the row.
pub struct Batcher {
    lanes: Vec<Lane>,
    builders: Vec<Builder>,
    null_invalid_dates: bool,
    most_rows: usize,
    rows: usize,
    bytes: usize,
    fingerprint: u64,
    misfits: Vec<Misfit>,
    sender: mpsc::Sender<Batch>,
}

impl Batcher {
    pub fn new(lanes: Vec<Lane>, null_invalid_dates: bool, most_rows: usize, sender: mpsc::Sender<Batch>) -> Self {
        let builders = lanes.iter().map(|lane| Builder::new(&lane.kind)).collect();
        let misfits = Vec::new();
        Self { lanes, builders, null_invalid_dates, most_rows, rows: 0, bytes: 0, fingerprint: 0, misfits, sender }
    }

    pub fn lanes(&self) -> &[Lane] {
        &self.lanes
    }

    pub fn nulls_invalid_dates(&self) -> bool {
        self.null_invalid_dates
    }

    #[inline(always)]
    pub fn push(&mut self, lane: usize, value: &Value) {
        if self.lanes[lane].cast.is_some() || !self.builders[lane].push_twin(value) {
            self.push_converted(lane, value);
        }
    }

    /// A short cut for [`Value::Null`].
    #[inline]
    pub fn push_null(&mut self, lane: usize) {
        if self.lanes[lane].nullable { self.builders[lane].push_null() } else { self.push(lane, &Value::Null) }
    }

    fn push_converted(&mut self, index: usize, value: &Value) {
        let Lane { name, cast, kind, nullable, .. } = &self.lanes[index];
        let cast_value = cast.as_ref().map(|cast| value.convert(cast, Rounding::Allow).ok_or(cast));
        let converted = match &cast_value {
            Some(Ok(converted)) => converted,
            Some(Err(cast)) => {
                let reason = format!("is no {cast}. Change its `cast`, or skip such rows with `badRows`");
                return self.refuse(index, value.to_string(), reason);
            }
            None => value,
        };
        let is_invalid_date = |value: &Value| match value {
            Value::Text(_) if kind.is_dated() => {
                matches!(value.convert(kind, Rounding::Refuse), Some(Value::InvalidDate(_)))
            }
            Value::List(items) => items.iter().any(|item| matches!(item, Value::InvalidDate(_))),
            _ => matches!(value, Value::InvalidDate(_)),
        };
        let builder = &mut self.builders[index];
        let reason = match converted {
            Value::Null if !nullable => {
                "cannot go into a column that needs a value. Leave such rows out with `where` or `badRows`".into()
            }
            _ if builder.push(converted) => return,
            Value::List(_) if is_invalid_date(converted) => {
                format!("holds a date that the sink lacks. Copy it with `cast: {{{name}: json}}`")
            }
            Value::Timestamp(_) | Value::Instant(_) if kind.is_dated() && *kind != Kind::Date => {
                format!(
                    "has more digits than {kind} holds. Drop them with `cast: {{{name}: \"{kind}\"}}`, or keep them as text"
                )
            }
            _ if !is_invalid_date(converted) => format!(
                "would change as {kind}. Choose a type with `cast: {{{name}: ...}}`, widen the sink's column, \
                 or skip such rows with `badRows`"
            ),
            _ if !self.null_invalid_dates => {
                "is a date that the sink lacks. Set `invalidDates: \"null\"` to copy it as NULL".to_owned()
            }
            _ if *nullable => return builder.push_null(),
            _ => "becomes NULL under `invalidDates`, and the sink's column needs a value. Let it take NULL".to_owned(),
        };
        self.refuse(index, value.to_string(), reason);
    }

    /// Stands in for a `push` of a value that the reader itself cannot pass on.
    pub fn refuse(&mut self, lane: usize, value: String, reason: String) {
        self.builders[lane].push_null();
        self.misfits.push(Misfit { row: self.rows, lane, value, reason });
    }

    /// For a reader of columns, which pushes the same number of rows to each lane and then sends them.
    pub fn push_column<'a>(&mut self, lane: usize, rows: usize, value: impl Fn(usize) -> Value<'a>) {
        let first = self.rows;
        for row in 0..rows {
            // `refuse` takes the row from here.
            self.rows = first + row;
            self.push(lane, &value(row));
        }
        self.rows = first;
    }

    /// For a reader that ends some rows first, and then takes their values lane by lane, in loops that each know one
    /// type. Both functions push a row's next value and move the row past it. `quick` may decline.
    #[inline(always)]
    pub fn push_next<Row: Copy>(
        &mut self,
        lane: usize,
        rows: &mut [Row],
        quick: impl Fn(&mut Row, &mut Run) -> bool + Copy,
        careful: impl Fn(&mut Row, &mut Self) -> Option<()>,
    ) -> Option<()> {
        let (ended, mut rest) = (self.rows, rows);
        loop {
            let taken = if self.lanes[lane].cast.is_none() { self.builders[lane].push_run(rest, quick) } else { 0 };
            // `refuse` takes the row from here.
            self.rows = ended - (rest.len() - taken);
            let Some((row, later)) = rest[taken..].split_first_mut() else { return Some(()) };
            careful(row, self)?;
            rest = later;
        }
    }

    /// As [`Self::end_row`], for rows that were pushed column by column.
    #[inline]
    pub fn end_rows(&mut self, rows: usize, bytes: usize) -> bool {
        // A NULL takes no room on some wires, but does in Arrow.
        (self.rows, self.bytes) = (self.rows + rows, self.bytes + bytes.max(rows * self.lanes.len() * 4));
        self.rows >= self.most_rows || self.bytes >= BATCH_BYTES
    }

    pub fn add_fingerprint(&mut self, fingerprint: u64) {
        self.fingerprint = self.fingerprint.wrapping_add(fingerprint);
    }

    /// Ends a row that took `bytes` on the wire. True: the batch is full, and must be sent.
    #[inline]
    pub fn end_row(&mut self, bytes: usize) -> bool {
        self.end_rows(1, bytes)
    }

    /// Sends the rows gathered so far, if any. Waits while the writer is behind.
    pub async fn send(&mut self, cursor: Option<Key>) -> Result<()> {
        if self.rows == 0 {
            return Ok(());
        }
        self.fill_constants();
        let mut arrays = Vec::new();
        for (index, (lane, builder)) in self.lanes.iter().zip(&mut self.builders).enumerate() {
            arrays.push(builder.finish(&mut |row, bytes| {
                let reason = format!("is not UTF-8 text. Copy it with `cast: {{{}: binary}}`", lane.name);
                self.misfits.push(Misfit { row, lane: index, value: Value::Bytes(bytes.into()).to_string(), reason });
            })?);
        }
        self.rows = 0;
        self.misfits.sort_by_key(|misfit| misfit.row);
        let batch = Batch {
            rows: RecordBatch::try_new(schema_of(&self.lanes), arrays)?,
            misfits: std::mem::take(&mut self.misfits),
            cursor,
            bytes: std::mem::take(&mut self.bytes) as u64,
            fingerprint: std::mem::take(&mut self.fingerprint),
        };
        self.forward(batch).await
    }

    /// Sends a batch of these lanes that was put together elsewhere.
    pub async fn forward(&mut self, batch: Batch) -> Result<()> {
        self.sender.send(batch).await.map_err(|_| Error::passing("the writer stopped"))
    }

    fn fill_constants(&mut self) {
        let rows = std::mem::take(&mut self.rows);
        for index in 0..self.lanes.len() {
            if let Origin::Constant(text) = self.lanes[index].origin.clone() {
                let value = Value::text(&text);
                let value = value.convert(&self.lanes[index].kind, Rounding::Refuse).unwrap_or(value);
                self.push_column(index, rows, |_| value.clone());
            }
        }
    }
}
