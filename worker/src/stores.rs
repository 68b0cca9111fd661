//! Keeps each run's source and sink, and so its connections, from one task to the next.

use std::collections::HashMap;
use std::sync::Arc;

use tranche_common::Result;
use tranche_common::address::Address;
use tranche_common::sink::Sink;
use tranche_common::source::Source;
use tranche_common::task::Task;
use tranche_connectors::{Store, store};
use tranche_proto::Connection;

/// An end that cannot be opened fails only the tasks that need it.
#[derive(Clone)]
pub struct Ends {
    pub source: Result<Arc<dyn Source>>,
    pub sink: Result<Arc<dyn Sink>>,
}

#[derive(Default)]
pub struct Stores {
    by_run: HashMap<String, Ends>,
}

fn open(connection: &Connection) -> Result<Store> {
    store(Address::parse(&connection.url)?)
}

impl Stores {
    pub fn of(&mut self, run: &str, task: &Task) -> Ends {
        let opened = || Ends {
            source: open(&task.source).map(|store| store.source),
            sink: open(&task.sink).map(|store| store.sink),
        };
        self.by_run.entry(run.to_owned()).or_insert_with(opened).clone()
    }

    pub fn forget(&mut self, run: &str) {
        self.by_run.remove(run);
    }
}
