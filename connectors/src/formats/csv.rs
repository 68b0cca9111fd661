//! Reads CSV. `csv_core` cuts the fields, and this tells NULL from an empty string and finds the header.

use std::io::{self, BufRead, Read};

use csv_core::{ReadFieldResult, ReadRecordResult};
use memchr::memchr_iter;
use tranche_common::Error;
use tranche_proto::ReadAs;

use super::records::{MOST_COLUMNS, MOST_ROW_BYTES, Record, Records, Token, too_long, wrong};
use super::stretch::{Stretch, stretches};

const DELIMITERS: [u8; 4] = *b",;\t|";
const BYTE_ORDER_MARK: &[u8] = "\u{feff}".as_bytes();
const SNIFFED_BYTES: u64 = 64 << 10;
const SKIP: &str = "If lines stand above the header, skip them with `readAs: {skipRows: N}`";

pub struct Reader<R> {
    text: io::Chain<io::Cursor<Vec<u8>>, R>,
    delimiter: u8,
    parser: csv_core::Reader,
    names: Vec<String>,
    /// With the unnamed columns at the end.
    width: usize,
    null_text: Vec<u8>,
    /// The header has a space after each delimiter, so the rows do too.
    is_spaced: bool,
    is_own: bool,
    line: u64,
    /// The row that was read to count the columns of a file with no header.
    first: Option<Record>,
    /// These three are of the last row: its text, where its fields end without their quotes, and which had any.
    raw: Vec<u8>,
    ends: Vec<usize>,
    quoted: Vec<bool>,
}

fn parser(delimiter: u8) -> csv_core::Reader {
    csv_core::ReaderBuilder::new().delimiter(delimiter).build()
}

/// The one that gives the most rows the same number of fields, above one.
fn likeliest_delimiter(sample: &[u8]) -> u8 {
    let score = |delimiter: &u8| {
        let (mut parser, mut rest, mut widths, mut width) = (parser(*delimiter), sample, Vec::new(), 0);
        while !rest.is_empty() && widths.len() < 50 {
            let (step, read, _) = parser.read_field(rest, &mut [0; 1024]);
            rest = &rest[read..];
            if let ReadFieldResult::Field { record_end } = step {
                width += 1;
                widths.extend(record_end.then(|| std::mem::take(&mut width)));
            }
        }
        widths.extend((width > 0).then_some(width + 1));
        widths
            .iter()
            .filter(|width| **width > 1)
            .map(|width| (widths.iter().filter(|other| *other == width).count(), *width))
            .max()
    };
    DELIMITERS.into_iter().rev().max_by_key(score).unwrap_or(b',')
}

impl<R: BufRead> Reader<R> {
    pub fn new(mut text: R, keys: &ReadAs, is_own: bool) -> io::Result<Self> {
        for _ in 0..keys.skip_rows {
            text.skip_until(b'\n')?;
        }
        let mut sample = Vec::new();
        text.by_ref().take(SNIFFED_BYTES).read_to_end(&mut sample)?;
        let mut line = u64::from(keys.skip_rows);
        // Excel's own way to name the delimiter.
        let named = if let [b's', b'e', b'p', b'=', delimiter, b'\r' | b'\n', ..] = sample[..] {
            Some(delimiter)
        } else {
            None
        };
        sample.drain(..named.map_or(0, |_| 5));
        let delimiter = match keys.delimiter.as_bytes() {
            [] if is_own => b',',
            [] => named.unwrap_or_else(|| likeliest_delimiter(&sample)),
            [delimiter] => *delimiter,
            b"\\t" | b"tab" => b'\t',
            _ => return Err(io::Error::other(Error::invalid("`delimiter` takes one ASCII character"))),
        };
        line += 1;
        let (text, null_text) = (io::Cursor::new(sample).chain(text), keys.null_text.clone().into_bytes());
        let mut reader = Self {
            text,
            delimiter,
            parser: parser(delimiter),
            names: Vec::new(),
            width: 0,
            null_text,
            is_spaced: false,
            is_own,
            line,
            first: None,
            raw: Vec::new(),
            ends: vec![0; MOST_COLUMNS + 1],
            quoted: Vec::new(),
        };
        let mut header = Record::default();
        while reader.fields(&mut header)? && is_blank(&header) {}
        reader.width = header.fields.len();
        if keys.header == Some(false) {
            reader.names = (1..=reader.width).map(|number| format!("column{number}")).collect();
            reader.first = Some(header).filter(|_| reader.width > 0);
            return Ok(reader);
        }
        let names = header.fields.iter().map(|(.., span)| str::from_utf8(&header.data[span.clone()]));
        let names = names
            .collect::<Result<Vec<_>, _>>()
            .map_err(|_| wrong(header.line, "it is not UTF-8. Name its `encoding` in `readAs`"))?;
        reader.is_spaced = !is_own && names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' '));
        reader.names = names.iter().map(|name| if is_own { name } else { name.trim() }.to_owned()).collect();
        while reader.names.pop_if(|name| name.is_empty()).is_some() {}
        // A data frame's index has no name.
        reader.names.first_mut().filter(|name| name.is_empty()).into_iter().for_each(|name| *name = "column1".into());
        let mut seen = std::collections::HashSet::new();
        match reader.names.iter().position(|name| name.is_empty() || !seen.insert(name)) {
            Some(index) => {
                Err(wrong(header.line, format!("column {} of the header has no name of its own. {SKIP}", index + 1)))
            }
            None => Ok(reader),
        }
    }

    /// Goes on with `text`, which starts with a row, at line `line`.
    pub fn jump(self, text: R, line: u64) -> Self {
        let mut parser = parser(self.delimiter);
        // A new parser would drop a byte order mark.
        parser.read_field(b"\n", &mut [0]);
        Self { text: io::Cursor::default().chain(text), parser, line, first: None, ..self }
    }

    /// Parts the rest of the text between rows.
    pub fn stretches(self, bytes: u64) -> io::Result<Vec<Stretch>> {
        stretches(self.text, self.delimiter, self.line, bytes)
    }

    /// Reads one row's fields as they stand.
    fn fields(&mut self, record: &mut Record) -> io::Result<bool> {
        record.fields.clear();
        self.quoted.clear();
        while let [byte @ (b'\r' | b'\n'), ..] = *self.text.fill_buf()? {
            self.text.consume(1);
            self.line += u64::from(byte == b'\n');
            if self.is_own && self.width == 1 {
                return Ok(true);
            }
        }
        record.line = self.line;
        self.raw.clear();
        let (mut end, mut count, lines_before) = (0, 0, self.parser.line());
        loop {
            if end == record.data.len() {
                record.data.resize(
                    Some(2 * end + 256)
                        .filter(|_| end < MOST_ROW_BYTES)
                        .ok_or_else(|| too_long(record.line))?
                        .min(MOST_ROW_BYTES),
                    0,
                );
            }
            let input = self.text.fill_buf()?;
            let (step, read, written, ended) =
                self.parser.read_record(input, &mut record.data[end..], &mut self.ends[count..]);
            self.raw.extend_from_slice(&input[..read]);
            self.text.consume(read);
            (end, count) = (end + written, count + ended);
            match step {
                ReadRecordResult::End => return Ok(false),
                _ if count > MOST_COLUMNS => return Err(wrong(record.line, "it has more than 4,096 fields")),
                ReadRecordResult::Record => break,
                _ => {}
            }
        }
        self.line += self.parser.line() - lines_before;
        self.find_quotes(count, record).map(|()| true)
    }

    /// Walks the row's text beside its fields, since the parser does not tell which were quoted.
    fn find_quotes(&mut self, count: usize, record: &mut Record) -> io::Result<()> {
        let is_mark_dropped =
            self.raw.starts_with(BYTE_ORDER_MARK) && !record.data[..self.ends[0]].starts_with(BYTE_ORDER_MARK);
        let (mut start, mut raw) = (0, &self.raw[if is_mark_dropped { BYTE_ORDER_MARK.len() } else { 0 }..]);
        for (index, &end) in self.ends[..count].iter().enumerate() {
            let (is_quoted, mut length) = (raw.first() == Some(&b'"'), end - start);
            if is_quoted {
                // The parser drops nothing of a field but quotes.
                let others = record.data[start..end].iter().filter(|byte| **byte != b'"').count();
                let quotes =
                    memchr_iter(b'"', raw).enumerate().take_while(|(before, at)| at - before <= others).count();
                length = others + quotes;
                if quotes % 2 == 1 {
                    return Err(wrong(
                        record.line,
                        "a quote is never closed. One inside a quoted field is written twice",
                    ));
                }
            }
            record.fields.push((index, Token::Bare, start..end));
            self.quoted.push(is_quoted);
            (start, raw) = (end, raw.get(length + 1..).unwrap_or_default());
        }
        Ok(())
    }
}

fn is_blank(record: &Record) -> bool {
    record.fields.iter().all(|(.., span)| record.data[span.clone()].trim_ascii().is_empty())
}

impl<R: BufRead> Records for Reader<R> {
    fn next(&mut self, record: &mut Record) -> io::Result<bool> {
        if let Some(first) = self.first.take() {
            *record = first;
        } else {
            loop {
                if !self.fields(record)? {
                    return Ok(false);
                }
                if self.is_own || !is_blank(record) || self.quoted.contains(&true) {
                    break;
                }
            }
        }
        let Record { data, fields, line, flaw } = record;
        let has_stray = fields.iter().skip(self.names.len()).any(|(.., span)| !span.is_empty());
        *flaw = None;
        if has_stray || fields.len() < self.names.len() && !fields.is_empty() {
            *flaw = Some(format!(
                "is line {line}, which has {} fields where the header names {}. {SKIP}",
                fields.len(),
                self.names.len()
            ));
            *data = fields.iter().map(|(.., span)| &data[span.clone()]).collect::<Vec<_>>().join(&b'|');
            return Ok(true);
        }
        fields.truncate(self.names.len());
        if self.is_spaced || fields.iter().any(|(.., span)| span.len() == self.null_text.len()) {
            fields.retain_mut(|(index, _, span)| {
                span.start += usize::from(self.is_spaced && *index > 0 && data[span.clone()].starts_with(b" "));
                self.quoted[*index] || data[span.clone()] != self.null_text
            });
        }
        Ok(true)
    }

    fn names(&self) -> &[String] {
        &self.names
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str, is_own: bool) -> io::Result<String> {
        let (mut reader, mut record, mut rows) =
            (Reader::new(text.as_bytes(), &ReadAs::default(), is_own)?, Record::default(), Vec::new());
        while reader.next(&mut record)? {
            let shown = |(index, _, span): &(usize, _, std::ops::Range<usize>)| {
                format!("{}={}", reader.names[*index], String::from_utf8_lossy(&record.data[span.clone()]))
            };
            rows.push(
                record.flaw.clone().unwrap_or_else(|| record.fields.iter().map(shown).collect::<Vec<_>>().join(" ")),
            );
        }
        Ok(rows.join("/"))
    }

    #[test]
    fn a_file_reads_the_same_however_it_was_saved() {
        for text in [
            "a,b\n1,\"x,y\"\n2,\n3,\"\"",
            "a;b;\r\n1;x,y;\r\n\r\n2;;\r\n3;\"\";\r\n;;\r\n",
            "sep=|\n a | b\r1| x,y\r2| \r  \r3|\"\"\r",
        ] {
            assert_eq!(read(text, false).unwrap(), "a=1 b=x,y/a=2/a=3 b=", "{text:?}");
        }
    }

    #[test]
    fn random_text_reads_the_same_in_stretches() {
        fn rows(reader: &mut Reader<&[u8]>, into: &mut Vec<String>) -> io::Result<()> {
            let mut record = Record::default();
            while reader.next(&mut record)? {
                let fields: Vec<_> =
                    record.fields.iter().map(|(at, _, span)| (at, &record.data[span.clone()])).collect();
                let fields = if record.flaw.is_none() { format!("{fields:?}") } else { String::new() };
                into.push(format!("{} {:?} {fields}", record.line, record.flaw));
            }
            Ok(())
        }
        let (mut random, mut cut) = (fastrand::Rng::with_seed(7), 0);
        let keys = ReadAs { delimiter: ",".into(), ..ReadAs::default() };
        for _ in 0..3000 {
            let words = ["x", "\u{feff}", ",", ",", "\n", "\r\n", "\r", "\"a\nb\"", "\"\"", "5\" disk", "\",\"\"\n\""];
            let body: String = (0..30).map(|_| words[random.usize(..words.len())]).collect();
            let text = format!("a,b{}{body}", ["\n", "\r\n"][random.usize(..2)]);
            let open = || Reader::new(text.as_bytes(), &keys, false).unwrap();
            let (mut whole, mut pieces) = (Vec::new(), Vec::new());
            let expected = rows(&mut open(), &mut whole).map_err(|error| error.to_string());
            let stretches = open().stretches(random.u64(1..20)).unwrap();
            let mut start = text.len() - stretches.iter().map(|stretch| stretch.bytes as usize).sum::<usize>();
            cut += usize::from(stretches.len() > 1);
            let outcome = stretches.iter().try_for_each(|&Stretch { line, bytes }| {
                start += bytes as usize;
                rows(&mut open().jump(&text.as_bytes()[start - bytes as usize..start], line), &mut pieces)
            });
            assert_eq!((outcome.map_err(|error| error.to_string()), pieces), (expected, whole), "{text:?}");
        }
        assert!(cut > 2000, "{cut}");
    }

    #[test]
    fn an_empty_string_is_told_from_null_beside_any_quotes() {
        for (field, text) in
            [("\"\"\"\"", "\""), ("\"x\"\"\"", "x\""), ("\"x\"y", "xy"), ("x\"", "x\""), ("\",\n\"", ",\n")]
        {
            let rows = read(&format!("a,b,c,d\n{field},,\"\",{field}\n\"\",{field},,"), true).unwrap();
            assert_eq!(rows, format!("a={text} c= d={text}/a= b={text}"));
        }
    }

    #[test]
    fn an_empty_line_is_a_row_only_in_a_file_of_our_own() {
        assert_eq!([true, false].map(|is_own| read("a\n\n1\n\n", is_own).unwrap()), ["/a=1/", "a=1"]);
        assert_eq!(read("a,b\n,\n", true).unwrap() + &read("a,b\n,\n1,2", true).unwrap(), "/a=1 b=2");
    }

    #[test]
    fn what_is_ambiguous_is_named_with_its_line() {
        assert!(
            read("Sales,,\n\na,b,c\n", false)
                .unwrap()
                .starts_with("is line 3, which has 3 fields where the header names 1")
        );
        assert!(
            read("a,b\n\"x\ny\",2\n1,\"2\n3,4\n", false)
                .unwrap_err()
                .to_string()
                .starts_with("line 4: a quote is never closed")
        );
    }
}
