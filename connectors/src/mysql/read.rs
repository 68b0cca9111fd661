//! Reads one page in the binary protocol, which keeps every bit of a float.

use mysql_async::prelude::Queryable;
use mysql_async::{Row, Value as Wire};
use tranche_common::batch::{Batcher, source_lanes};
use tranche_common::kind::Kind;
use tranche_common::range::{Key, KeyPart};
use tranche_common::schema::Column;
use tranche_common::source::{KeyColumn, SourceTable};
use tranche_common::value::decimal::parse_small;
use tranche_common::value::{Value, time};
use tranche_common::{Error, Result};

use super::connect::failed;
use super::{MySql, types};
use crate::sql::select::Selection;
use crate::sql::{Session, join};

/// What the wire's value does not tell of itself.
#[derive(Clone, Copy)]
enum Reading {
    Plain,
    Flag,
    Number,
    Bytes,
    Date,
    Instant,
}

/// What to select for a column, so that it can become `wanted`.
fn field(column: &Column, wanted: &Kind) -> (String, Reading) {
    let name = MySql::quote(&column.name);
    let reading = match (&column.kind, wanted) {
        (Kind::Boolean, _) => Reading::Flag,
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
fn try_push(wire: &Wire, reading: Reading, lane: usize, out: &mut Batcher) -> bool {
    match (wire, reading) {
        (Wire::Int(number), Reading::Plain) => out.try_push(lane, Value::Int(*number)),
        (Wire::Bytes(bytes), Reading::Plain) => out.try_push(lane, Value::Text(bytes.into())),
        (Wire::Bytes(bytes), Reading::Bytes) => out.try_push(lane, Value::Bytes(bytes.into())),
        (Wire::Bytes(bytes), Reading::Number) => {
            parse_small(bytes).is_some_and(|(digits, scale)| out.try_push(lane, Value::Decimal(digits, scale)))
        }
        (&Wire::Date(year @ 1.., month, day, ..), Reading::Date) => {
            time::days(year.into(), month.into(), day.into()).is_some_and(|days| out.try_push(lane, Value::Date(days)))
        }
        _ => false,
    }
}

/// Gives the row's size on the wire.
#[inline(never)]
fn push_row(row: &Row, lanes: &[(usize, Reading)], out: &mut Batcher) -> Option<usize> {
    let mut bytes = 0;
    for (index, &(lane, reading)) in lanes.iter().enumerate() {
        let wire = row.as_ref(index)?;
        bytes += if let Wire::Bytes(text) = wire { text.len() + 4 } else { 8 };
        if !try_push(wire, reading, lane, out) {
            out.push(lane, &value(wire, reading));
        }
    }
    Some(bytes)
}

fn value(wire: &Wire, reading: Reading) -> Value<'_> {
    match (wire, reading) {
        (Wire::NULL, _) => Value::Null,
        (Wire::Bytes(bytes), Reading::Number) => Value::Number(bytes.into()),
        (Wire::Bytes(bytes), Reading::Bytes) => Value::Bytes(bytes.into()),
        (Wire::Bytes(bytes), _) => Value::Text(bytes.into()),
        (Wire::Int(number), Reading::Flag) => Value::Bool(*number != 0),
        (Wire::UInt(number), Reading::Flag) => Value::Bool(*number != 0),
        (Wire::Int(number), _) => Value::Int(*number),
        (Wire::UInt(number), _) => Value::unsigned(*number),
        (Wire::Float(number), _) => Value::Float(*number),
        (Wire::Double(number), _) => Value::Double(*number),
        (&Wire::Date(year, month, day, hour, minute, second, micros), _) => {
            let clock = time::micros(hour.into(), minute, second, micros);
            match (time::days(year.into(), month.into(), day.into()).filter(|_| year > 0), reading) {
                (Some(days), Reading::Date) => Value::Date(days),
                (Some(days), Reading::Instant) => Value::Instant(i64::from(days) * time::DAY + clock),
                (Some(days), _) => Value::Timestamp(i64::from(days) * time::DAY + clock),
                (None, Reading::Date) => Value::InvalidDate(format!("{year:04}-{month:02}-{day:02}").into()),
                (None, _) => Value::InvalidDate(format!("{year:04}-{month:02}-{day:02} {}", Value::Time(clock)).into()),
            }
        }
        (&Wire::Time(negative, days, hours, minutes, seconds, micros), _) => {
            let micros = time::micros(i64::from(days) * 24 + i64::from(hours), minutes, seconds, micros);
            Value::Time(if negative { -micros } else { micros })
        }
    }
}

pub fn key_part(wire: &Wire) -> KeyPart {
    match wire {
        Wire::Int(number) => KeyPart::Int(*number),
        Wire::UInt(number) => KeyPart::UInt(*number),
        Wire::Float(number) => KeyPart::Float(f64::from(*number).to_bits()),
        Wire::Double(number) => KeyPart::Float(number.to_bits()),
        Wire::Bytes(bytes) => {
            String::from_utf8(bytes.clone()).map_or_else(|_| KeyPart::Bytes(bytes.clone()), KeyPart::Text)
        }
        other => KeyPart::Text(value(other, Reading::Plain).to_string()),
    }
}

/// A parameter is text in the connection's character set unless it is told to be something else.
pub fn operand(table: &SourceTable, key: &KeyColumn, part: &KeyPart, parameters: &mut Vec<KeyPart>) -> String {
    let (sql, part) = match (key.column.map(|index| &table.definition.columns[index].kind), part) {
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

pub fn bind(parameters: &[KeyPart]) -> mysql_async::Params {
    let values = parameters.iter().map(|part| match part {
        KeyPart::Int(number) => Wire::Int(*number),
        KeyPart::UInt(number) => Wire::UInt(*number),
        KeyPart::Float(bits) => Wire::Double(f64::from_bits(*bits)),
        KeyPart::Text(text) => text.into(),
        KeyPart::Bytes(bytes) => bytes.into(),
    });
    values.collect::<Vec<_>>().into()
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
        let cursor =
            |row: &Row| limit.map(|_| key.iter().filter_map(|&index| row.as_ref(index)).map(key_part).collect());
        let fields = join(fields.iter().enumerate(), ", ", |(index, sql)| format!("{sql} AS _tranche_{index}"));
        let sql = selection.query(if fields.is_empty() { "1" } else { &fields }, limit);
        let mut result = self.connection.exec_iter(sql, bind(&selection.parameters)).await.map_err(failed)?;
        let (mut rows, mut last) = (0, None);
        while let Some(row) = result.next().await.map_err(failed)? {
            let bytes = push_row(&row, &lanes, out).ok_or_else(|| Error::failed("the server sent a short row"))?;
            rows += 1;
            if out.end_row(bytes) {
                out.send(cursor(&row)).await?;
            }
            last = Some(row);
        }
        let cursor = last.and_then(|row| cursor(&row));
        out.send(cursor.clone()).await?;
        Ok((rows, cursor))
    }
}
