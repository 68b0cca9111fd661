//! How a command ends: its last words, its JSON and its exit status.

use std::io::Write;

use indicatif::HumanCount;
use serde_json::{Value, json};
use tranche_common::{Error, ErrorKind};
use tranche_proto::{Run, State, TableRun};

#[derive(Clone, Copy, PartialEq)]
pub enum Exit {
    Done = 0,
    Failed = 1,
    Wrong = 2,
    Different = 3,
    Interrupted = 130,
}

impl Exit {
    pub fn of(error: &Error) -> Self {
        if error.kind == ErrorKind::Invalid { Self::Wrong } else { Self::Failed }
    }
}

/// A reader that has gone, such as `head`, is no fault.
pub fn print(text: impl std::fmt::Display) {
    let _ = writeln!(std::io::stdout(), "{text}");
}

pub fn word(state: State) -> String {
    state.as_str_name().trim_start_matches("STATE_").to_lowercase()
}

pub fn describe(error: &tranche_proto::Error) -> String {
    if error.table.is_empty() { error.message.clone() } else { format!("{}: {}", error.table, error.message) }
}

fn table_json(table: &TableRun) -> Value {
    json!({
        "from": table.from,
        "to": table.to,
        "state": word(table.state()),
        "error": table.error.as_ref().map(|error| &error.message),
        "ranges": table.ranges,
        "rowsWritten": table.rows_written,
        "rowsSkipped": table.rows_skipped,
    })
}

pub fn to_json(run: &Run) -> Value {
    json!({
        "run": Some(&run.id).filter(|id| !id.is_empty()),
        "state": word(run.state()),
        "resumed": run.resumed,
        "rowsWritten": run.rows_written,
        "rowsSkipped": run.rows_skipped,
        "parallelCopies": run.parallel_copies,
        "retrying": run.retrying.iter().map(describe).collect::<Vec<_>>(),
        "warnings": run.warnings,
        "error": run.error.as_ref().map(describe),
        "tables": run.tables.iter().map(table_json).collect::<Vec<_>>(),
    })
}

/// The JSON of a command that failed before it had a run.
pub fn print_refusal(error: &Error) {
    print(to_json(&Run { state: State::Failed.into(), error: Some(error.to_proto("")), ..Run::default() }));
}

pub fn tell_problems(run: &Run) {
    run.warnings.iter().for_each(|warning| eprintln!("warning: {warning}"));
    let own = run.error.iter().filter(|error| error.table.is_empty());
    run.tables
        .iter()
        .flat_map(|table| &table.error)
        .chain(own)
        .for_each(|error| eprintln!("error: {}", describe(error)));
}

pub fn conclude(run: &Run, json: bool) -> Exit {
    tell_problems(run);
    let skipped =
        if run.rows_skipped > 0 { format!(" and {} skipped", HumanCount(run.rows_skipped)) } else { String::new() };
    let done = run.tables.iter().filter(|table| table.state() == State::Succeeded).count();
    let counts =
        format!("{} rows copied{skipped}, {done} of {} tables done", HumanCount(run.rows_written), run.tables.len());
    let (exit, words) = match run.state() {
        State::Succeeded => (Exit::Done, format!("Done: {counts}.")),
        State::Failed
            if run.tables.iter().flat_map(|table| &table.error).any(|error| error.kind() == ErrorKind::Different) =>
        {
            (Exit::Different, format!("The copy differs from the source: {counts}."))
        }
        State::Failed => {
            (Exit::Failed, format!("Failed: {counts}. Once the cause is gone, the same command goes on from there."))
        }
        State::Cancelled => (Exit::Failed, "Cancelled.".into()),
        _ => (Exit::Interrupted, format!("Stopped: {counts}. The same command goes on from there.")),
    };
    eprintln!("{words}");
    if json {
        print(to_json(run));
    }
    exit
}
