//! Turns ready work into a task, and records first what that task may do.

use std::collections::BTreeSet;

use tranche_common::job::JobExt;
use tranche_common::range::RangeId;
use tranche_common::sink::Hook;
use tranche_common::task::{CopyRange, Step, Task};
use tranche_proto::Lease;

use super::Holder;
use super::run::{Leased, Run, Work};
use super::table::Sizes;
use crate::records::{Phase, Stage, TableId, TableRecord};

impl Run {
    pub(super) fn grant(&mut self, work: Work, holder: Holder) -> (Lease, Task) {
        self.unqueue(work);
        let step = match work {
            Work::Hold => {
                let read = self.tables.values().filter(|table| table.will_read());
                let names: BTreeSet<_> = read.map(|table| table.record.spec.from.clone()).collect();
                // A query's tables are not known, so they cannot be locked while several readers line up.
                let readers = if names.contains(&None) { 1 } else { self.job.slots() };
                Step::Hold { tables: names.into_iter().flatten().collect(), readers }
            }
            Work::Run => self.run_step(),
            Work::Table(id) => self.table_step(id),
            Work::Publish(first) => {
                let layers = self.groups.under_way[&first].clone();
                layers
                    .iter()
                    .flatten()
                    .for_each(|id| self.note(*id, |record| !std::mem::replace(&mut record.publishing, true)));
                Step::Publish(
                    layers.iter().map(|layer| layer.iter().map(|id| self.tables[id].delivery()).collect()).collect(),
                )
            }
            Work::Split(id, range) => {
                let table = &self.tables[&id];
                let rows = Sizes::of(&table.plan, self.job.slots()).range_rows;
                Step::Split { plan: table.plan.clone(), bounds: table.ranges[&range].bounds.clone(), rows }
            }
            Work::Copy(id, range) => self.copy_step(id, range),
        };
        self.last_epoch += 1;
        self.leases.insert(
            self.last_epoch,
            Leased { work, holder, snapshot: self.snapshot_number(), reported: 0, in_flight: 0 },
        );
        (Lease { run: self.record.id.clone(), epoch: self.last_epoch }, Task::new(&self.job, step))
    }

    /// Stores the table's record if `change` says that it changed it.
    pub(super) fn note(&mut self, id: TableId, change: impl FnOnce(&mut TableRecord) -> bool) {
        if let Some(table) = self.tables.get_mut(&id)
            && change(&mut table.record)
        {
            self.changes.push(vec![table.save()]);
        }
    }

    fn run_step(&mut self) -> Step {
        if !std::mem::replace(&mut self.record.has_run_hooks, true) {
            self.store();
        }
        let run = self.record.id.clone();
        match self.record.stage {
            Stage::Before => Step::Hook(Hook::BeforeRun { run, statements: self.job.before.clone() }),
            Stage::After => Step::Hook(Hook::AfterRun { run, statements: self.job.after.clone() }),
            _ => Step::CleanUpRun(run),
        }
    }

    fn table_step(&mut self, id: TableId) -> Step {
        self.note(id, |record| record.phase == Phase::Prepare && !std::mem::replace(&mut record.touched, true));
        let table = &self.tables[&id];
        let plan = table.plan.clone();
        match table.record.phase {
            Phase::Unplanned | Phase::Design => Step::Design(Box::new(plan.draft.clone())),
            Phase::Prepare | Phase::Copy => Step::Prepare { plan, resumed: table.record.phase == Phase::Copy },
            Phase::Recheck => Step::Recheck { plan, fingerprint: table.needs_fingerprint() },
            Phase::Seal | Phase::Sealed => Step::Seal(table.delivery()),
            Phase::After => Step::Hook(Hook::AfterTable(plan)),
            Phase::Discard | Phase::CleanUp | Phase::Done => Step::CleanUp(table.delivery()),
        }
    }

    fn copy_step(&mut self, id: TableId, range: RangeId) -> Step {
        let snapshot = self.snapshot_number();
        self.note(id, |record| {
            let shared = if record.read_under.is_none_or(|earlier| earlier == snapshot) { snapshot } else { 0 };
            record.read_under.replace(shared) != Some(shared)
        });
        let table = &self.tables[&id];
        let (plan, stored) = (table.plan.clone(), &table.ranges[&range]);
        let sizes = Sizes::of(&plan, self.job.slots());
        let page_rows = sizes.page_rows.min(self.pace.rows_for_each(self.job.slots(), plan.source.row_bytes));
        Step::Copy(Box::new(CopyRange {
            range,
            bounds: stored.bounds.clone(),
            checkpoint: stored.progress.clone(),
            snapshot: self.snapshots.id(),
            page_rows,
            batch_rows: page_rows.min(plan.target.batch_rows),
            most_rows: sizes.range_rows.saturating_mul(2),
            skipped_elsewhere: table.record.totals.skipped - stored.progress.skipped,
            plan,
        }))
    }
}
