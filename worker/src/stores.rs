//! Keeps each run's source and sink, and so its connections, from one task to the next.

use std::collections::HashMap;
use std::sync::Arc;

use tranche_common::address::Address;
use tranche_common::sink::Sink;
use tranche_common::source::Source;
use tranche_common::task::Task;
use tranche_common::{Error, Result};
use tranche_connectors::{Store, store};

use crate::Reach;

/// An end that cannot be opened fails only the tasks that need it.
#[derive(Clone)]
pub struct Ends {
    pub source: Result<Arc<dyn Source>>,
    pub sink: Result<Arc<dyn Sink>>,
    pub staging: Option<Address>,
    /// Reads the sink back.
    pub written: Result<Arc<dyn Source>>,
}

#[derive(Default)]
pub struct Stores {
    sources: HashMap<String, Arc<dyn Source>>,
    sinks: HashMap<String, Store>,
}

fn kept<T: Clone>(open: &mut HashMap<String, T>, run: &str, anew: impl FnOnce() -> Result<T>) -> Result<T> {
    let end = open.get(run).cloned().map_or_else(anew, Ok)?;
    open.insert(run.to_owned(), end.clone());
    Ok(end)
}

impl Stores {
    pub fn of(&mut self, reach: &Reach, run: &str, task: &Task) -> Ends {
        let not_given = || Error::failed("the task has no such end");
        match reach.admit(task) {
            Ok([source, sink, staging]) => {
                let run = task.for_run.as_deref().unwrap_or(run);
                let source = kept(&mut self.sources, run, || Ok(store(source.ok_or_else(not_given)?)?.source));
                let sink = kept(&mut self.sinks, run, || store(sink.ok_or_else(not_given)?));
                Ends {
                    source,
                    staging,
                    written: sink.clone().map(|store| store.source),
                    sink: sink.map(|store| store.sink),
                }
            }
            Err(refusal) => {
                Ends { source: Err(refusal.clone()), sink: Err(refusal.clone()), staging: None, written: Err(refusal) }
            }
        }
    }

    pub fn forget(&mut self, run: &str) {
        self.sources.remove(run);
        self.sinks.remove(run);
    }
}
