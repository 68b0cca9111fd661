//! `_manifest.json`: the files that Tranche published in a folder, by run. Only these are ever removed.

use serde::{Deserialize, Serialize};
use tranche_common::range::PendingFile;
use tranche_common::{Error, Result};

use crate::storage::{Stat, file_name, inside};

pub const NAME: &str = "_manifest.json";
const FORMAT: u32 = 1;

#[derive(Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub runs: Vec<Publication>,
    /// The file that it was read from.
    #[serde(skip)]
    pub seen: Option<Stat>,
}

#[derive(Serialize, Deserialize)]
pub struct Publication {
    pub run: String,
    /// The job's key, the same in all its runs.
    pub job: String,
    /// What the names of its files start with.
    pub tag: String,
    pub from: String,
    pub files: Vec<PendingFile>,
}

impl Default for Manifest {
    fn default() -> Self {
        Self { format: FORMAT, runs: Vec::new(), seen: None }
    }
}

impl Manifest {
    pub fn parse(bytes: &[u8]) -> Result<Self> {
        let foreign = |why: String| Error::failed(why).advise("Move it away, or copy into another folder");
        let manifest: Self =
            serde_json::from_slice(bytes).map_err(|error| foreign(format!("it is not Tranche's: {error}")))?;
        if manifest.format > FORMAT {
            return Err(Error::failed(format!("it has format {}, which needs a newer Tranche", manifest.format)));
        }
        // What is listed here may be deleted, so it must lie in this folder.
        let stray =
            manifest.files().find(|file| !file_name(&file.name).starts_with("part-") || inside(&file.name).is_none());
        match stray {
            Some(file) => Err(foreign(format!("it lists `{}`, which Tranche did not write", file.name))),
            None => Ok(manifest),
        }
    }

    pub fn files(&self) -> impl Iterator<Item = &PendingFile> {
        self.runs.iter().flat_map(|publication| &publication.files)
    }

    pub fn has(&self, tag: &str) -> bool {
        self.runs.iter().any(|publication| publication.tag == tag)
    }
}
