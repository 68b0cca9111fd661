//! The rows of a text format, before their values have kinds.

use std::io::{self, BufReader, Read};
use std::ops::Range;

use tranche_common::{Error, Result};
use tranche_proto::{Format, ReadAs};

use super::{csv, json};

pub const MOST_ROW_BYTES: usize = 64 << 20;
pub const MOST_COLUMNS: usize = 4096;
pub const BUFFER_BYTES: usize = 64 << 10;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Token {
    /// A CSV field, which may be anything.
    Bare,
    /// A JSON string, without its quotes.
    Quoted,
    /// Any other JSON value.
    Json,
}

/// It leaves out its NULLs.
#[derive(Clone, Default)]
pub struct Record {
    pub data: Vec<u8>,
    /// Each with its index among the file's names.
    pub fields: Vec<(usize, Token, Range<usize>)>,
    pub line: u64,
    /// Why it is no good row. Then `data` holds its text.
    pub flaw: Option<String>,
}

impl Record {
    /// How much of `data` is in use.
    pub fn bytes(&self) -> usize {
        if self.flaw.is_some() { self.data.len() } else { self.fields.last().map_or(0, |(.., span)| span.end) }
    }
}

pub trait Records {
    /// False at the file's end.
    fn next(&mut self, record: &mut Record) -> io::Result<bool>;

    /// Those seen so far.
    fn names(&self) -> &[String];
}

pub fn wrong(line: u64, message: impl std::fmt::Display) -> io::Error {
    io::Error::other(Error::data(format!("line {line}: {message}")))
}

pub fn too_long(line: u64) -> io::Error {
    wrong(line, "a row is longer than 64 MiB. Look there for a quote that is never closed")
}

/// `is_own`: Tranche wrote the file, so an empty line in it is a row of NULLs.
pub fn open<'a>(
    stream: impl Read + 'a,
    format: Format,
    keys: &ReadAs,
    is_own: bool,
) -> io::Result<Box<dyn Records + 'a>> {
    let text = decoded(stream, keys)?;
    Ok(if format == Format::Csv {
        Box::new(csv::Reader::new(text, keys, is_own)?)
    } else {
        Box::new(json::Reader::new(text))
    })
}

/// As UTF-8, without a byte order mark.
pub fn decoded<'a>(stream: impl Read + 'a, keys: &ReadAs) -> io::Result<BufReader<Box<dyn Read + 'a>>> {
    let mut decoder = encoding_rs_io::DecodeReaderBytesBuilder::new();
    decoder.encoding(encoding(keys).map_err(io::Error::other)?).bom_override(true).utf8_passthru(true).strip_bom(true);
    Ok(BufReader::with_capacity(BUFFER_BYTES, Box::new(decoder.build(stream))))
}

fn encoding(keys: &ReadAs) -> Result<Option<&'static encoding_rs::Encoding>> {
    let unknown = || {
        Error::invalid(format!("`encoding` is `{}`, and takes a name such as windows-1252 or utf-16le", keys.encoding))
    };
    let named = (!keys.encoding.is_empty())
        .then(|| encoding_rs::Encoding::for_label(keys.encoding.as_bytes()).ok_or_else(unknown));
    // Decoding UTF-8 would replace what is wrong in it, and say nothing.
    Ok(named.transpose()?.filter(|encoding| *encoding != encoding_rs::UTF_8))
}
