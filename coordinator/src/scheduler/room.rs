//! Which workers can open a job's ends, and whether they and the databases have room for one more task.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use tranche_common::address::Address;
use tranche_common::job::{JobExt, is_bare_name};
use tranche_common::{Error, Result};
use tranche_proto::{Job, JoinRequest};

use crate::records::Millis;

pub struct Worker {
    pub offer: JoinRequest,
    pub heard_at: Millis,
    pub draining: bool,
}

/// For the source, then for the sink.
pub type Pair<T> = [T; 2];

#[derive(Clone)]
enum Location {
    Network,
    /// In the workers' own connections files.
    Own(String),
    Disk(PathBuf),
}

/// What a worker must have to open one end.
#[derive(Clone)]
pub struct Need {
    labels: BTreeMap<String, String>,
    location: Location,
    place: String,
    cap: Option<u32>,
    /// Rows pass through a store, so the writer need not listen.
    is_staged: bool,
}

impl Need {
    pub fn of(job: &Job) -> Pair<Self> {
        let placement = job.placement.clone().unwrap_or_default();
        [(&job.source, placement.read), (&job.sink, placement.write)].map(|(end, labels)| {
            let connection = job.connection(end);
            let address = Address::parse(&connection.url).ok().filter(|_| !connection.url.is_empty());
            let location = match address.as_ref().and_then(Address::local_path) {
                _ if is_bare_name(&connection.url) => Location::Own(connection.url.clone()),
                Some(path) => Location::Disk(path.to_owned()),
                None => Location::Network,
            };
            Self {
                labels,
                location,
                place: job.place(end),
                cap: connection.max_connections,
                is_staged: !job.staging.is_empty(),
            }
        })
    }

    fn has_labels(&self, worker: &Worker) -> bool {
        self.labels.iter().all(|(key, value)| worker.offer.labels.get(key) == Some(value))
    }

    /// The disk on which the worker finds this end, empty if it is on none. `None`: it cannot open it.
    pub fn disk<'a>(&self, worker: &'a Worker) -> Option<&'a str> {
        let disk = match &self.location {
            Location::Network => "",
            Location::Own(name) => worker.offer.connections.get(name)?.disk.as_str(),
            Location::Disk(path) => {
                let roots = worker.offer.roots.iter().filter(|root| path.starts_with(&root.path));
                &roots.max_by_key(|root| root.path.len())?.disk
            }
        };
        self.has_labels(worker).then_some(disk)
    }
}

/// What one task asks for.
pub struct Want<'a> {
    pub needs: &'a Pair<Need>,
    /// `None` for an end that it does not open.
    pub connections: Pair<Option<u32>>,
    /// The disks that the run has used so far.
    pub disks: &'a Pair<Option<String>>,
    /// The only worker that can open the source for it.
    pub reader: Option<&'a str>,
    pub booking: Booking,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Booking {
    Slot,
    /// A quick look may be one more than a worker's slots, so that a full cluster still takes jobs.
    Look,
    /// Takes no slot, and keeps its connections for long.
    Snapshot,
}

#[derive(Clone)]
pub struct Seat {
    pub worker: String,
    /// The worker that streams the rows to it.
    pub reader: Option<String>,
    pub booking: Booking,
    pub connections: Pair<Option<u32>>,
}

impl Seat {
    pub fn workers(&self) -> impl Iterator<Item = &String> {
        [&self.worker].into_iter().chain(&self.reader)
    }
}

#[derive(Clone, Copy, Default)]
struct Open {
    tasks: u32,
    snapshots: u32,
}

pub struct Room<'a> {
    /// With the slots in use.
    pub workers: BTreeMap<&'a str, (&'a Worker, u32)>,
    open: BTreeMap<String, Open>,
}

impl<'a> Room<'a> {
    pub fn new(awake: impl Iterator<Item = &'a Worker>) -> Self {
        Self { workers: awake.map(|worker| (&worker.offer.worker[..], (worker, 0))).collect(), open: BTreeMap::new() }
    }

    pub fn occupy(&mut self, seat: &Seat, needs: &Pair<Need>) {
        for worker in seat.workers().filter(|_| seat.booking != Booking::Snapshot) {
            self.workers.get_mut(&worker[..]).into_iter().for_each(|(_, busy)| *busy += 1);
        }
        for (need, connections) in needs.iter().zip(seat.connections) {
            let open = self.open.entry(need.place.clone()).or_default();
            *(if seat.booking == Booking::Snapshot { &mut open.snapshots } else { &mut open.tasks }) +=
                connections.unwrap_or(0);
        }
    }

    /// The lowest that the job or a worker's own file gives.
    pub fn cap(&self, need: &Need) -> Option<u32> {
        let Location::Own(name) = &need.location else { return need.cap };
        let own = self.workers.values().filter_map(|(worker, _)| worker.offer.connections.get(name)?.max_connections);
        own.chain(need.cap).min()
    }

    /// Snapshots leave a connection for tasks, and a task that is alone always runs, so that no run waits for ever.
    fn is_within_caps(&self, want: &Want) -> bool {
        let ends = || want.needs.iter().zip(want.connections);
        ends().all(|(need, connections)| {
            let Some(cap) = self.cap(need).filter(|_| connections > Some(0)) else { return true };
            let more: u32 = ends().filter(|(other, _)| other.place == need.place).filter_map(|(_, more)| more).sum();
            let Open { tasks, snapshots } = self.open.get(&need.place).copied().unwrap_or_default();
            match want.booking {
                Booking::Snapshot => tasks + snapshots == 0 || tasks.max(1) + snapshots + more <= cap,
                _ => tasks == 0 || tasks + snapshots + more <= cap,
            }
        })
    }

    fn opens(want: &Want, end: usize, worker: &Worker) -> bool {
        let is_chosen = match want.reader {
            Some(reader) if reader == worker.offer.worker => true,
            Some(_) if end == 0 => false,
            _ => !worker.draining,
        };
        let is_same_disk = |disk: &str| want.disks[end].as_ref().is_none_or(|used| used == disk);
        want.connections[end].is_none() || is_chosen && want.needs[end].disk(worker).is_some_and(is_same_disk)
    }

    /// The worker with the most free slots. The outer `None`: no worker suits, however long it waits.
    fn freest(&self, booking: Booking, suits: impl Fn(&Worker) -> bool) -> Option<Option<String>> {
        let suitable = self.workers.values().filter(|(worker, _)| suits(worker));
        let free =
            suitable.map(|(worker, busy)| (i64::from(worker.offer.slots) - i64::from(*busy), &worker.offer.worker));
        let (free, worker) = free.max()?;
        let fits = free > 0 || free == 0 && booking == Booking::Look || booking == Booking::Snapshot;
        Some(fits.then(|| worker.clone()))
    }

    /// `None`: all that suit are busy. An error says which worker is lacking.
    pub fn find(&self, want: &Want) -> Result<Option<Seat>> {
        let (reads, writes) = (|worker: &_| Self::opens(want, 0, worker), |worker: &_| Self::opens(want, 1, worker));
        let workers = match self.freest(want.booking, |worker| reads(worker) && writes(worker)) {
            Some(worker) => worker.map(|worker| (worker, None)),
            None => {
                let lacks =
                    |end: usize| want.connections[end].is_some() && !self.any(|worker| Self::opens(want, end, worker));
                if let Some(end) = (0..2).find(|end| lacks(*end)) {
                    return Err(self.lacking(&want.needs[end], ["source", "sink"][end]));
                }
                let writer = self.freest(want.booking, |worker| {
                    writes(worker) && (want.needs[1].is_staged || !worker.offer.flight_url.is_empty())
                });
                let writer = writer.ok_or_else(|| {
                    Error::invalid("no worker opens both ends, and none that opens the sink takes rows from another")
                        .advise("Start those with `--listen`, or give the job `staging`")
                })?;
                let reader = self.freest(want.booking, reads).flatten();
                if want.booking == Booking::Snapshot { reader.zip(Some(None)) } else { writer.zip(reader.map(Some)) }
            }
        };
        let seat = |(worker, reader)| Seat { worker, reader, booking: want.booking, connections: want.connections };
        Ok(workers.filter(|_| self.is_within_caps(want)).map(seat))
    }

    fn any(&self, holds: impl Fn(&Worker) -> bool) -> bool {
        self.workers.values().any(|(worker, _)| holds(worker))
    }

    fn lacking(&self, need: &Need, end: &str) -> Error {
        let labels = need.labels.iter().map(|(key, value)| format!(" --label {key}={value}")).collect::<String>();
        let is_opened = self.any(|worker| !worker.draining && need.disk(worker).is_some());
        match &need.location {
            _ if !self.any(|worker| !worker.draining && need.has_labels(worker)) => {
                Error::passing(format!("no worker can open the {end}. Start one with `tranche worker{labels}`"))
            }
            Location::Disk(path) if !is_opened => {
                Error::denied(format!("{} is outside the roots of the workers", path.display()))
                    .advise("Give a whole path below a worker's `--root`")
            }
            Location::Own(name) if !is_opened => Error::invalid(format!("no worker has a connection called `{name}`"))
                .advise("`tranche workers` lists theirs. A folder is given by its whole path"),
            _ => {
                Error::passing(format!("the workers that have seen this run's {end} are gone. Start one of them again"))
            }
        }
    }

    /// Refuses an end that is another folder on each worker.
    pub fn check_shared(&self, need: &Need) -> Result<()> {
        let seen = self.workers.values().filter_map(|(worker, _)| Some((need.disk(worker)?, &worker.offer.name)));
        let seen: BTreeMap<_, _> = seen.collect();
        if seen.len() <= 1 {
            return Ok(());
        }
        let names: BTreeSet<_> = seen.into_values().map(String::as_str).collect();
        let names = names.into_iter().collect::<Vec<_>>().join(", ");
        let way = match need.location {
            Location::Own(_) => "Give it one URL in all their files",
            _ => "Mount one folder as the same `--root` on all of them",
        };
        Err(Error::invalid(format!("the workers {names} do not share {}", need.place))
            .advise(format!("{way}, or pick the workers with `placement`")))
    }
}
