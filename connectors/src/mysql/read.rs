//! Reads one page in the binary protocol, which keeps every bit of a float.

use tranche_common::batch::{Batcher, Block, Run, source_lanes};
use tranche_common::kind::Kind;
use tranche_common::range::{Key, KeyPart};
use tranche_common::schema::Column;
use tranche_common::source::{KeyColumn, SourceTable};
use tranche_common::value::decimal::parse_small;
use tranche_common::value::{Value, time};
use tranche_common::{Error, Result};

use super::wire::{Cell, Cells, Layout};
use super::{MySql, types};
use crate::sql::select::Selection;
use crate::sql::{Session, join};

/// For a smaller table, tuning the session would cost more than it saves.
const LARGE_TABLE_BYTES: u64 = 16 << 20;

/// What the wire's value does not tell of itself.
#[derive(Clone, Copy)]
enum Reading {
    Plain,
    Flag,
    Number,
    Bytes,
    Date,
    /// A date for a server of the same family.
    DateText,
    Instant,
}

/// What to select for a column, so that it can become `wanted`.
fn field(column: &Column, wanted: &Kind) -> (String, Reading) {
    let name = MySql::quote(&column.name);
    let reading = match (&column.kind, wanted) {
        (Kind::Boolean, _) => Reading::Flag,
        (Kind::Date, Kind::Native) => Reading::DateText,
        (Kind::Date, _) => Reading::Date,
        (_, Kind::Native) | (Kind::Binary { .. }, _) | (Kind::Verbatim, Kind::Binary { .. }) => Reading::Bytes,
        (Kind::Decimal { .. }, _) => Reading::Number,
        (Kind::TimestampTz { .. }, _) => Reading::Instant,
        _ => Reading::Plain,
    };
    let sql = match reading {
        _ if types::base(&column.type_name) == "bit" => format!("CAST({name} AS UNSIGNED)"),
        Reading::Plain if types::is_shape(&column.type_name) => {
            format!("CONCAT(IF(ST_SRID({name}) = 0, '', CONCAT('SRID=', ST_SRID({name}), ';')), ST_AsText({name}))")
        }
        _ => name,
    };
    (sql, reading)
}

/// An `enum` or a `set` sorts by its number, and compares with text by its label.
pub fn key_field(table: &SourceTable, key: &KeyColumn) -> String {
    match key.column.map(|index| types::base(&table.definition.columns[index].type_name)) {
        Some("enum" | "set" | "bit") => format!("CAST({} AS UNSIGNED)", key.sql),
        _ => key.sql.clone(),
    }
}

/// Pushes the commonest values by the shortest way. False: the value needs [`value`].
#[inline(always)]
fn try_push(cell: Cell, reading: Reading, out: &mut Run) -> bool {
    match (cell, reading) {
        (Cell::Int(number), Reading::Plain) => out.push(Value::Int(number)),
        (Cell::Bytes(bytes), Reading::Plain) => out.push(Value::Text(bytes.into())),
        (Cell::Bytes(bytes), Reading::Bytes) => out.push(Value::Bytes(bytes.into())),
        (Cell::Bytes(bytes), Reading::Number) => {
            parse_small(bytes).is_some_and(|(digits, scale)| out.push(Value::Decimal(digits, scale)))
        }
        (Cell::Date(year @ 1.., month, day, _), Reading::Date) => {
            time::days(year, month, day).is_some_and(|days| out.push(Value::Date(days)))
        }
        (Cell::Date(year @ ..=9999, month @ ..=12, day @ ..=31, _), Reading::DateText) => {
            let [[a, b], [c, d], [e, f], [g, h]] =
                [(year / 100) as u8, (year % 100) as u8, month, day].map(|pair| [b'0' + pair / 10, b'0' + pair % 10]);
            out.push(Value::Bytes([a, b, c, d, b'-', e, f, b'-', g, h][..].into()))
        }
        _ => false,
    }
}

/// The lanes take the rows' first values.
fn push_rows(packets: &[&[u8]], layouts: &[Layout], lanes: &[(usize, Reading)], out: &mut Batcher) -> Option<()> {
    let mut rows = Vec::with_capacity(packets.len());
    for packet in packets {
        rows.push(Cells::new(packet, layouts.len())?);
    }
    for (column, (&layout, &(lane, reading))) in layouts.get(..lanes.len())?.iter().zip(lanes).enumerate() {
        let careful = |cells: &mut Cells, out: &mut Batcher| {
            match cells.next(column, layout)? {
                Cell::Null => out.push_null(lane),
                cell => out.push(lane, &value(cell, reading)),
            }
            Some(())
        };
        // Each of these pairs gets a loop of its own, with no choice left in it.
        macro_rules! push {
            ($(($layout:ident, $reading:ident)),*) => {
                match (layout, reading) {
                    $((Layout::$layout, Reading::$reading) => push!(Layout::$layout; Reading::$reading),)*
                    _ => push!(layout; reading),
                }
            };
            ($layout:expr; $reading:expr) => {
                out.push_next(lane, &mut rows, #[inline(always)] move |cells, out| {
                    let Some(cell) = cells.next(column, $layout) else { return false };
                    try_push(cell, $reading, out)
                }, careful)
            };
        }
        push!(
            (Int32, Plain),
            (Int64, Plain),
            (Bytes, Plain),
            (Bytes, Bytes),
            (Bytes, Number),
            (Date, Date),
            (Date, DateText)
        )?;
    }
    Some(())
}

fn value(cell: Cell<'_>, reading: Reading) -> Value<'_> {
    match (cell, reading) {
        (Cell::Null, _) => Value::Null,
        (Cell::Bytes(bytes), Reading::Number) => Value::Number(bytes.into()),
        (Cell::Bytes(bytes), Reading::Bytes) => Value::Bytes(bytes.into()),
        (Cell::Bytes(bytes), _) => Value::Text(bytes.into()),
        (Cell::Int(0), Reading::Flag) => Value::Bool(false),
        (Cell::Int(_) | Cell::UInt(_), Reading::Flag) => Value::Bool(true),
        (Cell::Int(number), _) => Value::Int(number),
        (Cell::UInt(number), _) => Value::UInt(number),
        (Cell::Float(number), _) => Value::Float(number),
        (Cell::Double(number), _) => Value::Double(number),
        (Cell::Time(micros), _) => Value::Time(micros),
        (Cell::Date(year, month, day, clock), _) => {
            match (time::days(year, month, day).filter(|_| year > 0), reading) {
                (Some(days), Reading::Date | Reading::DateText) => Value::Date(days),
                (Some(days), Reading::Instant) => Value::Instant(i64::from(days) * time::DAY + clock),
                (Some(days), _) => Value::Timestamp(i64::from(days) * time::DAY + clock),
                (None, Reading::Date | Reading::DateText) => {
                    Value::InvalidDate(format!("{year:04}-{month:02}-{day:02}").into())
                }
                (None, _) => Value::InvalidDate(format!("{year:04}-{month:02}-{day:02} {}", Value::Time(clock)).into()),
            }
        }
    }
}

pub fn key_part(cell: Cell) -> KeyPart {
    match cell {
        Cell::Int(number) => KeyPart::Int(number),
        Cell::UInt(number) => KeyPart::UInt(number),
        Cell::Float(number) => KeyPart::Float(f64::from(number).to_bits()),
        Cell::Double(number) => KeyPart::Float(number.to_bits()),
        Cell::Bytes(bytes) => {
            str::from_utf8(bytes).map_or_else(|_| KeyPart::Bytes(bytes.into()), |text| KeyPart::Text(text.into()))
        }
        other => KeyPart::Text(value(other, Reading::Plain).to_string()),
    }
}

/// A parameter is text in the connection's character set unless it is told to be something else.
pub fn operand(table: &SourceTable, key: &KeyColumn, part: &KeyPart, parameters: &mut Vec<KeyPart>) -> String {
    let (sql, part) = match (key.column.map(|index| &table.definition.columns[index].kind), part) {
        // The server compares every row with it, and takes longer over a parameter.
        (Some(Kind::Int { .. }), KeyPart::Int(number)) => return number.to_string(),
        (Some(Kind::Binary { .. }), KeyPart::Text(text)) => ("UNHEX(?)".into(), KeyPart::Text(hex::encode(text))),
        (Some(Kind::Binary { .. }), KeyPart::Bytes(bytes)) => ("UNHEX(?)".into(), KeyPart::Text(hex::encode(bytes))),
        (Some(Kind::Decimal { precision, scale }), _) => {
            (format!("CAST(? AS DECIMAL({precision},{scale}))"), part.clone())
        }
        _ => ("?".into(), part.clone()),
    };
    parameters.push(part);
    sql
}

pub fn bind(parameters: &[KeyPart]) -> Vec<Option<KeyPart>> {
    parameters.iter().cloned().map(Some).collect()
}

impl MySql {
    pub async fn read_page(
        &mut self,
        selection: &Selection<'_, Self>,
        limit: Option<u64>,
        out: &mut Batcher,
    ) -> Result<(u64, Option<Key>)> {
        let table = selection.table;
        let lanes = source_lanes(out.lanes()).map(|(index, column, lane)| {
            let (sql, reading) = field(&table.definition.columns[column], lane.wanted());
            (sql, (index, reading))
        });
        let (mut fields, lanes): (Vec<_>, Vec<_>) = lanes.unzip();
        let key = selection.key.iter().filter(|_| limit.is_some()).map(|key| key_field(table, key));
        let key = crate::sql::select::share_fields(&mut fields, key);
        let fields = join(fields.iter().enumerate(), ", ", |(index, sql)| format!("{sql} AS _tranche_{index}"));
        let sql = selection.query(if fields.is_empty() { "1" } else { &fields }, limit);
        let parameters = bind(&selection.parameters);
        let columns = if table.bytes() >= LARGE_TABLE_BYTES {
            self.connection.start_export(&sql, &parameters, self.max_packet).await?
        } else {
            self.connection.start(&sql, &parameters).await?
        };
        let layouts: Vec<_> = columns.iter().map(Layout::of).collect();
        let garbled = || Error::failed("the server sent a row that cannot be read");
        let cursor = |row: &[u8]| {
            let cells = Cells::all(row, &layouts);
            let parts =
                || key.iter().map(|index| Some(key_part(*cells.as_ref()?.get(*index)?))).collect::<Option<Key>>();
            limit.filter(|_| !row.is_empty()).map(|_| parts().ok_or_else(garbled)).transpose()
        };
        let (mut count, mut last) = (0, Vec::new());
        loop {
            let mut block = Block::default();
            let rows = self.connection.rows(|row| block.end_row(row.len() + 3 * lanes.len(), out)).await?;
            let Some(&row) = rows.last() else { break };
            push_rows(&rows, &layouts, &lanes, out).ok_or_else(garbled)?;
            count += rows.len() as u64;
            row.clone_into(&mut last);
            if block.fills_batch {
                out.send(cursor(&last)?).await?;
            }
        }
        let cursor = cursor(&last)?;
        out.send(cursor.clone()).await?;
        Ok((count, cursor))
    }
}
