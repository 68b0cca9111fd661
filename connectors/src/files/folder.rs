//! One table's folder, with the hidden folder in it where a run's files wait. These calls block.

use std::any::Any;
use std::collections::BTreeSet;

use tranche_common::plan::Draft;
use tranche_common::range::PendingFile;
use tranche_common::{Error, Result, crash};
use tranche_proto::Layout;

use super::Files;
use super::manifest::{self, Manifest};
use crate::storage::{Stat, file_name, get, inside, join, parent, put};

/// There from the table's preparation to its clean-up. An object store has no folder whose absence would tell.
const OPEN: &str = "_open";

#[derive(Clone)]
pub struct Folder {
    pub files: Files,
    pub path: String,
    pub pending: String,
}

impl Folder {
    pub fn new(files: &Files, draft: &Draft) -> Result<Self> {
        let (name, keys) = (&draft.spec.to.name, &draft.spec.files);
        let path = inside(name).filter(|path| !path.is_empty() || keys.is_some());
        let path =
            path.ok_or_else(|| Error::invalid(format!("`to` is `{name}`, which leads outside the sink's folder")))?;
        let path =
            if keys.as_ref().is_some_and(|keys| keys.layout() == Layout::Merge) { parent(&path).into() } else { path };
        Ok(Self { files: files.clone(), pending: join(&path, &format!("_tranche_{}", draft.tag)), path })
    }

    pub fn pending_path(&self, name: &str) -> String {
        join(&self.pending, &format!("_{}.pending", file_name(name)))
    }

    /// Only this makes the hidden folder, so a worker that wakes after the clean-up can leave nothing behind.
    pub fn create(&self) -> Result<()> {
        let storage = &*self.files.storage;
        storage
            .make_folder(&self.pending)
            .and_then(|()| put(storage, &join(&self.pending, OPEN), b""))
            .and_then(|()| storage.sync(&self.pending))
            .map_err(self.files.cannot("write", &self.path))
    }

    pub fn stat(&self, path: &str) -> Result<Option<Stat>> {
        self.files.storage.stat(path).map_err(self.files.cannot("read", path))
    }

    pub fn is_open(&self) -> Result<bool> {
        Ok(self.stat(&join(&self.pending, OPEN))?.is_some())
    }

    /// What a reader would take for data.
    pub fn visible(&self) -> Result<Vec<Stat>> {
        let mut entries = self.files.storage.list(&self.path).map_err(self.files.cannot("list", &self.path))?;
        entries.retain(|entry| !file_name(&entry.path).starts_with(['_', '.']));
        Ok(entries)
    }

    pub fn find_visible(&self, file: &PendingFile) -> Result<Option<Stat>> {
        Ok(self.stat(&join(&self.path, &file.name))?.filter(|found| found.bytes == file.bytes))
    }

    /// Wherever it is.
    pub fn find(&self, file: &PendingFile) -> Result<Option<Stat>> {
        match self.stat(&self.pending_path(&file.name))?.filter(|found| found.bytes == file.bytes) {
            None => self.find_visible(file),
            pending => Ok(pending),
        }
    }

    /// Files that were revealed before are passed over.
    pub fn reveal(&self, files: &[PendingFile]) -> Result<()> {
        let (storage, mut folders) = (&self.files.storage, BTreeSet::new());
        for file in files {
            let path = join(&self.path, &file.name);
            if folders.insert(parent(&path).to_owned()) {
                storage.make_folder(parent(&path)).map_err(self.files.cannot("write", &path))?;
            }
            storage.rename(&self.pending_path(&file.name), &path).map_err(self.files.cannot("write", &path))?;
            crash::point("reveal");
        }
        folders.iter().try_for_each(|folder| storage.sync(folder).map_err(self.files.cannot("write", folder)))
    }

    pub fn remove(&self, file: &PendingFile) -> Result<()> {
        let path = join(&self.path, &file.name);
        self.files.storage.remove(&path).map_err(self.files.cannot("remove", &path))
    }

    /// The mark goes first, so that a file which is finished later is removed by its writer.
    pub fn remove_pending(&self) -> Result<()> {
        let storage = &self.files.storage;
        storage
            .remove(&join(&self.pending, OPEN))
            .and_then(|()| storage.clear(&self.pending))
            .map_err(self.files.cannot("remove", &self.pending))
    }

    /// Keeps two runs from changing the manifest at once.
    pub fn lock(&self) -> Result<Box<dyn Any>> {
        self.files.storage.lock(&self.path).map_err(self.files.cannot("write", &self.path))
    }

    pub fn manifest(&self) -> Result<Manifest> {
        let path = join(&self.path, manifest::NAME);
        let Some(seen) = self.stat(&path)? else { return Ok(Manifest::default()) };
        let bytes = get(&*self.files.storage, &path).map_err(self.files.cannot("read", &path))?;
        Ok(Manifest {
            seen: Some(seen),
            ..Manifest::parse(&bytes).map_err(|error| error.context(self.files.label(&path)))?
        })
    }

    pub fn write_manifest(&self, manifest: &Manifest) -> Result<()> {
        let (path, bytes) = (join(&self.path, manifest::NAME), serde_json::to_vec_pretty(manifest)?);
        self.files
            .storage
            .replace(&path, manifest.seen.as_ref(), &bytes, &self.pending)
            .map_err(self.files.cannot("write", &path))
    }
}
