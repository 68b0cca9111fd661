//! One table's folder, with the hidden folder in it where a run's files wait.

use std::fs::{File, TryLockError};
use std::io::{self, ErrorKind};
use std::path::{Component, Path, PathBuf};

use object_store::local::LocalFileSystem;
use object_store::{ObjectStoreExt, PutPayload};
use tokio::fs;
use tranche_common::plan::Draft;
use tranche_common::range::PendingFile;
use tranche_common::{Error, Result};

use super::manifest::{self, Manifest};

#[derive(Clone)]
pub struct Folder {
    pub path: PathBuf,
    pub pending: PathBuf,
}

fn at(path: &Path) -> impl FnOnce(io::Error) -> Error {
    move |error| Error::file(format!("cannot write {}", path.display()), &error)
}

/// `None` for a file that is not there.
fn found<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    result.map(Some).or_else(|error| if error.kind() == ErrorKind::NotFound { Ok(None) } else { Err(error) })
}

/// Makes the names in a folder survive a power cut.
pub async fn sync(folder: &Path) -> Result<()> {
    fs::File::open(folder).await.map_err(at(folder))?.sync_all().await.map_err(at(folder))
}

impl Folder {
    pub fn new(root: &Path, draft: &Draft) -> Result<Self> {
        let name = Path::new(&draft.spec.to.name);
        if name.as_os_str().is_empty() || !name.components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(Error::invalid(format!("`to` is `{}`, which leads outside the sink's folder", name.display())));
        }
        let path = root.join(name);
        Ok(Self { pending: path.join(format!("_tranche_{}", draft.tag)), path })
    }

    pub fn pending_path(&self, name: &str) -> PathBuf {
        self.pending.join(format!("_{name}.pending"))
    }

    /// Only this makes the hidden folder, so a worker that wakes after the clean-up can leave nothing behind.
    pub async fn create(&self) -> Result<()> {
        fs::create_dir_all(&self.pending).await.map_err(at(&self.path))?;
        sync(&self.path).await?;
        sync(self.path.parent().unwrap_or(&self.path)).await
    }

    /// The names that a reader would take for data.
    pub async fn visible(&self) -> Result<Vec<String>> {
        let mut names = Vec::new();
        if let Some(mut entries) = found(fs::read_dir(&self.path).await).map_err(at(&self.path))? {
            while let Some(entry) = entries.next_entry().await.map_err(at(&self.path))? {
                names.push(entry.file_name().to_string_lossy().into_owned());
            }
        }
        names.retain(|name| !name.starts_with(['_', '.']));
        Ok(names)
    }

    async fn has(&self, path: &Path, file: &PendingFile) -> Result<bool> {
        Ok(found(fs::metadata(path).await).map_err(at(path))?.is_some_and(|found| found.len() == file.bytes))
    }

    pub async fn is_visible(&self, file: &PendingFile) -> Result<bool> {
        self.has(&self.path.join(&file.name), file).await
    }

    pub async fn is_pending(&self, file: &PendingFile) -> Result<bool> {
        self.has(&self.pending_path(&file.name), file).await
    }

    /// Files that were revealed before are passed over.
    pub async fn reveal(&self, files: &[PendingFile]) -> Result<()> {
        for file in files {
            found(fs::rename(self.pending_path(&file.name), self.path.join(&file.name)).await)
                .map_err(at(&self.path))?;
            tranche_common::crash::point("reveal");
        }
        sync(&self.path).await
    }

    pub async fn remove(&self, file: &PendingFile) -> Result<()> {
        found(fs::remove_file(self.path.join(&file.name)).await).map(drop).map_err(at(&self.path))
    }

    pub async fn remove_pending(&self) -> Result<()> {
        match found(fs::remove_dir_all(&self.pending).await) {
            Err(error) if error.kind() == ErrorKind::DirectoryNotEmpty => {
                Err(Error::passing("a worker is still writing"))
            }
            removed => removed.map(drop).map_err(at(&self.pending)),
        }
    }

    /// Keeps two runs from changing the manifest at once. A file system with no locks gets none.
    pub fn lock(&self) -> Result<File> {
        let folder = File::open(&self.path).map_err(at(&self.path))?;
        match folder.try_lock() {
            Err(TryLockError::WouldBlock) => Err(Error::passing("another run is publishing into the same folder")),
            Ok(()) | Err(TryLockError::Error(_)) => Ok(folder),
        }
    }

    pub async fn manifest(&self) -> Result<Manifest> {
        let path = self.path.join(manifest::NAME);
        let bytes = found(fs::read(&path).await).map_err(at(&self.path))?;
        let manifest = bytes.map(|bytes| Manifest::parse(&bytes)).transpose();
        Ok(manifest.map_err(|error| error.context(path.display()))?.unwrap_or_default())
    }

    pub async fn write_manifest(&self, manifest: &Manifest) -> Result<()> {
        let payload = PutPayload::from(serde_json::to_vec_pretty(manifest)?);
        let failed = |error: object_store::Error| {
            Error::failed(format!("cannot write the manifest in {}: {error}", self.path.display()))
        };
        let store = LocalFileSystem::new_with_prefix(&self.path).map_err(failed)?.with_fsync(true);
        store.put(&manifest::NAME.into(), payload).await.map(drop).map_err(failed)
    }
}
