//! Finds the files that a path or a glob means, and tells whether they have changed.

use std::collections::HashSet;
use std::time::UNIX_EPOCH;

use tranche_common::job::duration;
use tranche_common::plan::TableSpec;
use tranche_common::range::Piece;
use tranche_common::source::{Delta, SourceTable};
use tranche_common::watermark::{Scale, Watermark};
use tranche_common::{Error, Result, digest};

use super::Files;
use crate::sql::OWN_PREFIX;
use crate::storage::{Stat, inside, parent};

const SIGNS: [char; 4] = ['*', '?', '[', '{'];
const MOST_FILES: usize = 1_000_000;
const DIGEST_DIGITS: usize = 16;

pub struct Found {
    /// The folder before the glob's first sign.
    pub base: String,
    pub files: Vec<Stat>,
}

pub fn piece(Stat { path, bytes, modified, version, .. }: Stat, rows: u64) -> Piece {
    Piece { path, bytes, modified, version, groups: None, lines: None, rows, shown_as: None }
}

impl Files {
    /// A folder stands for all that is below it. `takes_hidden`: names that start with `_` or `.` match too.
    pub(super) fn find(&self, pattern: &str, takes_hidden: bool) -> Result<Found> {
        let outside =
            || Error::invalid(format!("`{pattern}` leads outside the source. Name a folder further up as the source"));
        let pattern = inside(pattern).ok_or_else(outside)?;
        if !pattern.is_empty()
            && let Some(file) = self
                .storage
                .stat(&pattern)
                .or_else(|error| if pattern.contains(SIGNS) { Ok(None) } else { Err(error) })
                .map_err(self.cannot("read", &pattern))?
        {
            return Ok(Found { base: parent(&pattern).into(), files: vec![file] });
        }
        let (base, below) = match pattern.find(SIGNS) {
            Some(sign) => (parent(&pattern[..sign]), pattern[parent(&pattern[..sign]).len()..].trim_start_matches('/')),
            None => (&pattern[..], "**"),
        };
        let glob = globset::GlobBuilder::new(below).literal_separator(true).build();
        let glob = glob
            .map_err(|error| Error::invalid(format!("`{pattern}` is no glob: {}", error.kind())))?
            .compile_matcher();
        let depth = if below.contains("**") { usize::MAX } else { below.split('/').count() };
        let mut files = self.storage.walk(base, depth).map_err(self.cannot("list", base))?;
        let is_hidden = |name: &str| {
            name.starts_with(OWN_PREFIX)
                || name.starts_with(".tranche-")
                || !takes_hidden && name.starts_with(['_', '.'])
        };
        files.retain(|file| {
            let rest = file.path.get(base.len()..).unwrap_or_default().trim_start_matches('/');
            glob.is_match(rest)
                && !rest.split('/').any(is_hidden)
                && self.only.as_ref().is_none_or(|only| *only == file.path)
        });
        if files.len() > MOST_FILES {
            return Err(Error::invalid(format!(
                "`{pattern}` matches more than a million files. Split it into several entries"
            )));
        }
        files.sort_by(|one, other| one.path.cmp(&other.path));
        Ok(Found { base: base.into(), files })
    }

    pub(super) fn check_unchanged(&self, piece: &Piece) -> Result<()> {
        match self.storage.stat(&piece.path).map_err(self.cannot("read", &piece.path))? {
            None => Err(Error::changed(format!("{} vanished during the run", piece.path))),
            Some(now)
                if (now.bytes, now.modified) != (piece.file_bytes(), piece.modified)
                    || now.version.as_ref().zip(piece.version.as_ref()).is_some_and(|(now, then)| now != then) =>
            {
                Err(Error::changed(format!(
                    "{} changed during the run. `minAge` leaves alone a file that is still being written",
                    piece.path
                )))
            }
            Some(_) => Ok(()),
        }
    }
}

/// Keeps the files within `minAge` and the window of modification.
pub fn keep_due(files: &mut Vec<Stat>, spec: &TableSpec) -> Result<()> {
    let now = UNIX_EPOCH.elapsed().unwrap_or_default();
    let newest = duration("minAge", spec.settings.min_age())?
        .map_or(i128::MAX, |age| now.saturating_sub(age).as_micros() as i128);
    let bound = |key, text: &String, open| if text.is_empty() { Ok(open) } else { Scale::Instant.read(key, text) };
    let keys = spec.files.clone().unwrap_or_default();
    let window = bound("`modifiedAfter`", &keys.modified_after, i128::MIN)?
        ..bound("`modifiedBefore`", &keys.modified_before, i128::MAX)?.min(newest);
    files.retain(|file| window.contains(&file.modified.into()));
    Ok(())
}

/// Keeps the files that are new or changed. The next watermark names those that are there now, and the earlier
/// ones too if a limit on their age may have hidden some.
pub fn narrow(table: &mut SourceTable, watermark: &Watermark, is_partial: bool) {
    let seen: HashSet<_> = watermark.files.as_bytes().chunks(DIGEST_DIGITS).collect();
    let mut files = String::new();
    table.pieces.retain(|Piece { path, bytes, modified, version, .. }| {
        let mark = digest(&format!("{bytes} {modified} {} {path}", version.as_deref().unwrap_or_default()));
        if !files.ends_with(&mark) {
            files.push_str(&mark);
        }
        !seen.contains(mark.as_bytes())
    });
    if is_partial {
        let listed: HashSet<_> = files.as_bytes().chunks(DIGEST_DIGITS).collect();
        let hidden: String = seen.difference(&listed).map(|mark| String::from_utf8_lossy(mark)).collect();
        files.push_str(&hidden);
    }
    table.rows = table.pieces.iter().map(|piece| piece.rows).sum();
    let passed = Some(format!("{} files", files.len() / DIGEST_DIGITS));
    let next = Watermark { passed, has_started: true, files, generation: watermark.generation + 1 };
    table.delta = Some(Delta { next, may_be_open: false });
}
