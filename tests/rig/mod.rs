//! What the tests share: fresh sources and sinks, and the binary as a process.

mod cluster;
mod end;
mod process;

use std::path::PathBuf;
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Etcd, free_port, joined, wait_for_port, words};
pub use end::{End, Server, block_on};
pub use process::{Ended, Process};
use tempfile::TempDir;

/// Only a hang takes this long.
const PATIENCE: Duration = Duration::from_secs(120);

pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    let start = Instant::now();
    while !holds() {
        assert!(start.elapsed() < PATIENCE, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Where `tests/servers` keeps what it installs.
pub fn servers_home() -> PathBuf {
    std::env::var_os("TRANCHE_SERVERS").map_or("/var/tmp/tranche-servers".into(), PathBuf::from)
}

pub fn certificate(name: &str) -> String {
    servers_home().join("tls").join(name).display().to_string()
}

/// A source, a sink, and a working folder that holds the job and its state.
pub struct Rig {
    pub source: End,
    pub sink: End,
    pub folder: TempDir,
}

impl Rig {
    pub fn new(source: Server, sink: Server) -> Self {
        Self { source: End::new(source), sink: End::new(sink), folder: TempDir::new().unwrap() }
    }

    /// Writes `job.yaml`. `keys` are the inside of a YAML flow mapping.
    pub fn job(&self, keys: &str) -> &Self {
        let job = format!("{{source: '{}', sink: '{}', {keys}}}", self.source.url, self.sink.url);
        std::fs::write(self.folder.path().join("job.yaml"), job).unwrap();
        self
    }

    pub fn start_with(&self, arguments: &[&str], environment: &[(&str, &str)]) -> Process {
        Process::start(self.folder.path(), arguments, environment)
    }

    pub fn tranche(&self, arguments: &[&str]) -> Ended {
        self.start_with(arguments, &[]).wait()
    }

    pub fn start(&self) -> Process {
        self.start_with(&["run", "job.yaml"], &[])
    }

    pub fn run(&self) -> Ended {
        self.start().wait()
    }

    /// Runs the job until it dies at a crash point, such as `after-commit:2`, or ends.
    pub fn crash_at(&self, point: &str) -> Ended {
        self.start_with(&["run", "job.yaml"], &[("TRANCHE_CRASH_AT", point)]).wait()
    }

    /// The rows that the newest run has checkpointed.
    pub fn written(&self) -> u64 {
        self.tranche(&["runs"]).json["runs"][0]["rowsWritten"].as_u64().unwrap_or(0)
    }

    pub fn wait_for_rows(&self, rows: u64) {
        wait_until("rows are written", || self.written() >= rows);
    }

    #[track_caller]
    pub fn assert_copied(&self, table: &str) {
        assert_same(&self.sink.table(table), &self.source.table(table));
        assert_eq!(self.sink.leftovers(), [""; 0]);
    }
}

/// Shows the first difference alone.
#[track_caller]
pub fn assert_same(found: &[String], wanted: &[String]) {
    let difference = found.iter().zip(wanted).find(|(found, wanted)| found != wanted);
    assert_eq!((found.len(), difference), (wanted.len(), None));
}
