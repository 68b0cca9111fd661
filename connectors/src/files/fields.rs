//! Gives the fields of CSV and JSON rows their kinds, a lane at a time.

use tranche_common::batch::{Batcher, Run};
use tranche_common::kind::Kind;
use tranche_common::schema::Column;
use tranche_common::value::{Value, time};

use super::read::GUESSED;
use crate::formats::infer;
use crate::formats::records::{Record, Token};

/// A record, with the number of its field for each of the table's columns.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    record: &'a Record,
    fields: &'a [u32],
}

impl<'a> Line<'a> {
    /// `places` has the table's column for each of the file's names. A record with a flaw gets no fields.
    pub fn all(records: &'a [Record], places: &[Option<usize>], columns: usize, room: &'a mut Vec<u32>) -> Vec<Self> {
        room.clear();
        room.resize(records.len() * columns, u32::MAX);
        let lines = records.iter().zip(room.chunks_mut(columns)).map(|(record, fields)| {
            for (field, (index, ..)) in record.fields.iter().enumerate().filter(|_| record.flaw.is_none()) {
                places[*index].into_iter().for_each(|place| fields[place] = field as u32);
            }
            Self { record, fields }
        });
        lines.collect()
    }

    #[inline(always)]
    fn field(self, place: usize) -> Option<(&'a [u8], Token)> {
        let (_, token, span) = self.record.fields.get(self.fields[place] as usize)?;
        Some((&self.record.data[span.clone()], *token))
    }
}

/// A lane, and the table's column that feeds it.
pub struct Feed<'a> {
    pub lane: usize,
    pub place: usize,
    pub column: &'a Column,
    pub wanted: Kind,
    /// The column's kind was guessed, and is not cast.
    pub keeps_guess: bool,
    pub date_format: &'a str,
}

impl Feed<'_> {
    /// `constant` is what the path says of the column. One lane `names_flaws`.
    pub fn push(
        &self,
        lines: &mut [Line],
        (path, constant): (&str, Option<&str>),
        names_flaws: bool,
        out: &mut Batcher,
    ) {
        let Self { lane, place, .. } = *self;
        let careful = |line: &mut Line, out: &mut Batcher| {
            let Record { data, flaw, line: number, .. } = line.record;
            match (flaw, line.field(place).or(constant.map(|text| (text.as_bytes(), Token::Bare)))) {
                (Some(flaw), _) if names_flaws => {
                    out.refuse(lane, String::from_utf8_lossy(data).into(), format!("(in {path}) {flaw}"));
                }
                (Some(_), _) | (_, None) => out.push_null(lane),
                (_, Some((text, token))) => match self.value(text, token) {
                    Some(value) => out.push(lane, &value),
                    None => {
                        let Column { name, kind, .. } = self.column;
                        let reason = format!(
                            "(line {number} of {path}) is no {kind}, as the sampled ones are. \
                             Start again with `--restart` and `cast: {{{name}: text}}`"
                        );
                        out.refuse(lane, String::from_utf8_lossy(text).into(), reason);
                    }
                },
            }
            Some(())
        };
        // Each of these gets a loop of its own.
        macro_rules! push {
            ($quick:expr) => {
                out.push_next(
                    lane,
                    lines,
                    #[inline(always)]
                    |line, run| {
                        let Some((text, token)) = line.field(place) else { return false };
                        $quick(text, token, run)
                    },
                    careful,
                )
            };
        }
        match self.wanted {
            Kind::Text { .. } => push!(try_text),
            Kind::Int { .. } | Kind::Decimal { .. } if self.date_format.is_empty() => push!(try_number),
            Kind::Date if self.date_format.is_empty() => push!(try_date),
            _ => push!(|_, _, _| false),
        };
    }

    /// `None`: it is unlike the values from which the column's kind was guessed.
    #[inline]
    fn value<'a>(&self, text: &'a [u8], token: Token) -> Option<Value<'a>> {
        let Self { column, wanted, keeps_guess, date_format, .. } = self;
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
            _ if *keeps_guess => match (infer::plain(text, token, date_format)?, &column.kind) {
                // It would arrive as 0 or 1.
                (Value::Bool(_), Kind::Int { .. } | Kind::Decimal { .. } | Kind::Numeric | Kind::Double)
                    if *wanted != Kind::Boolean =>
                {
                    return None;
                }
                (value, _) => value,
            },
            _ if wanted.is_dated() => infer::plain(text, token, date_format).unwrap_or_else(as_text),
            _ => as_text(),
        })
    }
}

#[inline(always)]
fn try_text(text: &[u8], _: Token, run: &mut Run) -> bool {
    run.push(Value::Text(text.into()))
}

#[inline(always)]
fn try_number(text: &[u8], token: Token, run: &mut Run) -> bool {
    match infer::small_number(text, token) {
        Some((digits, 0)) => run.push(Value::Int(digits)),
        Some((digits, scale)) => run.push(Value::Decimal(digits, scale)),
        None => false,
    }
}

#[inline(always)]
fn try_date(text: &[u8], _: Token, run: &mut Run) -> bool {
    time::plain_date(text).is_some_and(|days| run.push(Value::Date(days)))
}
