//! Runs one task, and reports how it ended.

use std::time::Duration;

use tokio_util::task::AbortOnDropHandle;
use tranche_common::schema::TableName;
use tranche_common::source::{Listing, Source};
use tranche_common::task::{Outcome, Report, Step, Task};
use tranche_common::{Error, Result};

use crate::copy;
use crate::link::Link;
use crate::stores::Ends;

/// Also keeps the snapshot's connection from looking idle.
const SNAPSHOT_CHECK_INTERVAL: Duration = Duration::from_secs(2);

pub async fn run(mut link: Link, ends: Ends, task: Task) {
    // A task of its own, so that a panic is reported like any other fault.
    let outcome = AbortOnDropHandle::new(tokio::spawn(perform(link.clone(), ends, task.step))).await;
    let report = match outcome.map_err(Error::from).flatten() {
        Ok(Some(outcome)) => Report::Done(outcome),
        Ok(None) => return,
        Err(error) => Report::Failed(error),
    };
    // If this is lost, the lease runs out and the task is granted again.
    let _ = link.report(&report).await;
}

/// `None`: the task has made its last report itself.
async fn perform(mut link: Link, Ends { source, sink }: Ends, step: Step) -> Result<Option<Outcome>> {
    Ok(Some(match step {
        Step::List { schemas } => Outcome::Listed(source?.list(&schemas).await?),
        Step::Browse => Outcome::Listed(browse(&*source?).await?),
        Step::Probe => Outcome::Probed(sink?.probe().await?),
        Step::Hold { tables, readers } => return hold(&mut link, &*source?, &tables, readers).await,
        Step::Inspect { spec, in_snapshot } => Outcome::Inspected(Box::new(source?.inspect(&spec, in_snapshot).await?)),
        Step::Design(draft) => Outcome::Targeted(Box::new(sink?.design(&draft).await?)),
        Step::Prepare { plan, resumed } => Outcome::Targeted(Box::new(sink?.prepare(&plan, resumed).await?)),
        Step::Split { plan, bounds, rows } => Outcome::Cut(source?.split(&plan.source, &bounds, rows).await?),
        Step::Copy(range) => return copy::copy(link, source?, &*sink?, *range).await.map(|()| None),
        Step::Recheck { plan, fingerprint } => {
            let source = source?;
            let fingerprint =
                if fingerprint { Some(source.fingerprint(&plan.source, &plan.layout().lanes).await?) } else { None };
            Outcome::Rechecked { marks: source.marks(&plan.source).await?, fingerprint }
        }
        Step::Seal(table) => Outcome::Sealed(sink?.seal(&table).await?),
        Step::Publish(layers) => Outcome::Published(sink?.publish(&layers).await?),
        Step::Hook(hook) => sink?.run_hook(&hook).await.map(|()| Outcome::Nothing)?,
        Step::CleanUp(table) => sink?.clean_up(&table).await.map(|()| Outcome::Nothing)?,
        Step::CleanUpRun(run) => sink?.clean_up_run(&run).await.map(|()| Outcome::Nothing)?,
    }))
}

async fn browse(source: &dyn Source) -> Result<Listing> {
    match source.databases().await? {
        Some(entries) => Ok(Listing { entries, ..Listing::default() }),
        None => source.list(&[]).await,
    }
}

/// Ends only with the snapshot, or with the lease.
async fn hold(link: &mut Link, source: &dyn Source, tables: &[TableName], readers: u32) -> Result<Option<Outcome>> {
    let mut held = source.hold_snapshot(tables, readers).await?;
    link.report(&Report::Holding(held.snapshot())).await?;
    loop {
        tokio::time::sleep(SNAPSHOT_CHECK_INTERVAL).await;
        held.check().await?;
    }
}
