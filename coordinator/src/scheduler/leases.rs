//! Which worker gets which task, and for how long.

use std::collections::BTreeMap;

use tranche_common::Error;
use tranche_proto::Lease;

use super::run::Work;
use super::{Holder, LEASE_MILLIS, Order, Scheduler, Worker};

/// The free slots of the workers that can be given tasks.
struct Room(BTreeMap<String, i64>);

impl Room {
    /// Takes a slot on the least busy worker, or on the one named.
    fn take(&mut self, only: Option<&str>, slots: i64) -> Option<String> {
        let eligible =
            self.0.iter_mut().filter(|(worker, free)| **free >= slots && only.is_none_or(|only| only == *worker));
        let (worker, free) = eligible.max_by_key(|(_, free)| **free)?;
        *free -= slots;
        Some(worker.clone())
    }
}

impl Scheduler {
    pub fn join(&mut self, worker: &str, slots: u32) {
        self.workers.insert(worker.to_owned(), Worker { slots, heard_at: self.now });
    }

    pub fn leave(&mut self, worker: &str) {
        self.workers.remove(worker);
        self.lose(|holder| holder.worker == worker);
    }

    /// Renews the leases that hold, and gives the others.
    pub fn heartbeat(&mut self, worker: &str, mut leases: Vec<Lease>) -> Vec<Lease> {
        if let Some(worker) = self.workers.get_mut(worker) {
            worker.heard_at = self.now;
        }
        leases.retain(|lease| {
            let holder = match self.runs.get_mut(&lease.run) {
                Some(run) => run.leases.get_mut(&lease.epoch).map(|leased| &mut leased.holder),
                None => self
                    .errands
                    .get_mut(&lease.epoch)
                    .filter(|errand| errand.session == lease.run)
                    .and_then(|errand| errand.holder.as_mut()),
            };
            holder.map(|holder| holder.expires = self.now + LEASE_MILLIS).is_none()
        });
        leases
    }

    pub(super) fn expire(&mut self) {
        let now = self.now;
        self.lose(|holder| holder.expires <= now);
    }

    fn lose(&mut self, is_lost: impl Fn(&Holder) -> bool) {
        for run in self.runs.values_mut() {
            let lost: Vec<_> =
                run.leases.iter().filter(|(_, leased)| is_lost(&leased.holder)).map(|(epoch, _)| *epoch).collect();
            lost.into_iter().for_each(|epoch| run.lose(epoch, self.now));
        }
        for (id, _) in self.errands.extract_if(.., |_, errand| errand.holder.as_ref().is_some_and(&is_lost)) {
            self.effects.answers.push((id, Err(Error::passing("its worker was lost"))));
        }
    }

    fn room(&self) -> Room {
        let awake = self.workers.iter().filter(|(_, worker)| worker.heard_at + LEASE_MILLIS > self.now);
        let mut free: BTreeMap<_, _> = awake.map(|(id, worker)| (id.clone(), i64::from(worker.slots))).collect();
        let leases = self.runs.values().flat_map(|run| run.leases.values()).filter(|leased| leased.work != Work::Hold);
        let errands = self.errands.values().filter_map(|errand| errand.holder.as_ref());
        for holder in leases.map(|leased| &leased.holder).chain(errands) {
            free.get_mut(&holder.worker).into_iter().for_each(|free| *free -= 1);
        }
        Room(free)
    }

    pub(super) fn dispatch(&mut self) {
        let mut room = self.room();
        let expires = self.now + LEASE_MILLIS;
        for (id, errand) in self.errands.iter_mut().filter(|(_, errand)| errand.holder.is_none()) {
            let Some(worker) = room.take(None, 1) else { break };
            let lease = Lease { run: errand.session.clone(), epoch: *id };
            self.effects.orders.push((worker.clone(), Order::Grant(lease, Box::new(errand.task.clone()))));
            errand.holder = Some(Holder { worker, expires });
        }
        let mut runs: Vec<_> = self.runs.values_mut().collect();
        // The run with the fewest leases chooses first, so that runs share the slots evenly.
        while let Some(index) = (0..runs.len()).min_by_key(|index| runs[*index].leases.len()) {
            let run = &mut runs[index];
            let placed = run
                .next()
                .and_then(|work| Some((work, room.take(run.pinned_to(work), i64::from(work != Work::Hold))?)));
            let Some((work, worker)) = placed else {
                runs.remove(index);
                continue;
            };
            let (lease, task) = run.grant(work, Holder { worker: worker.clone(), expires });
            self.effects.orders.push((worker, Order::Grant(lease, Box::new(task))));
        }
    }
}
