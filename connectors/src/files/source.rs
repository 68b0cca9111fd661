//! A folder can be listed, and what a run has written there can be read back.

use async_trait::async_trait;
use tranche_common::batch::{Batcher, Lane};
use tranche_common::plan::TableSpec;
use tranche_common::range::{Bounds, Cut, Ending};
use tranche_common::schema::TableName;
use tranche_common::source::{Entry, EntryKind, HeldSnapshot, Listing, Read, Source, SourceTable};
use tranche_common::{Error, Result};

use super::{Files, written};

fn unreadable<T>() -> Result<T> {
    Err(Error::invalid("this version of Tranche reads only databases. A SQLite file is given as sqlite://PATH"))
}

#[async_trait]
impl Source for Files {
    async fn list(&self, _schemas: &[String]) -> Result<Listing> {
        let refused = |error: std::io::Error| {
            Error::invalid(format!("cannot list the folder {}: {error}", self.root.display()))
                .advise("A database is given as a URL or a connection's name, and a SQLite file as sqlite://PATH")
        };
        let mut entries = Vec::new();
        let mut folder = tokio::fs::read_dir(&self.root).await.map_err(refused)?;
        while let Some(found) = folder.next_entry().await.map_err(refused)? {
            let file = tokio::fs::metadata(found.path()).await.ok().filter(|metadata| metadata.is_file());
            let kind = if file.is_some() { EntryKind::File } else { EntryKind::Folder };
            let name = TableName::new(None, found.file_name().to_string_lossy());
            entries.push(Entry { bytes: file.map(|file| file.len()), ..Entry::new(name, kind) });
        }
        entries.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(Listing { engine: "files".into(), entries, ..Listing::default() })
    }

    async fn inspect(&self, _spec: &TableSpec, _in_snapshot: bool) -> Result<SourceTable> {
        unreadable()
    }

    async fn split(&self, table: &SourceTable, bounds: &Bounds, _rows: u64) -> Result<Vec<Cut>> {
        written::split(table, bounds)
    }

    async fn hold_snapshot(&self, _tables: &[TableName], _readers: u32) -> Result<Box<dyn HeldSnapshot>> {
        unreadable()
    }

    async fn read(&self, read: Read<'_>, out: &mut Batcher) -> Result<Ending> {
        written::read(read, out).await.map(|()| Ending::Complete)
    }

    async fn marks(&self, _table: &SourceTable) -> Result<Vec<String>> {
        unreadable()
    }

    async fn fingerprint(&self, _table: &SourceTable, _lanes: &[Lane]) -> Result<u64> {
        unreadable()
    }
}
