//! A local folder: each table is a folder of Parquet files with a manifest.

mod folder;
mod manifest;
mod parquet;
mod sink;
mod source;
mod writer;
mod written;

use std::path::PathBuf;
use std::sync::Arc;

use tranche_common::address::Address;

use crate::Store;

struct Files {
    root: PathBuf,
}

pub fn store(address: Address) -> Store {
    let files = Arc::new(Files { root: address.path.into() });
    Store { source: files.clone(), sink: files }
}
