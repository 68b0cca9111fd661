//! Rewrites the rows that differ, from the source as it is now.

use std::collections::HashSet;
use std::sync::Arc;

use futures::TryStreamExt;
use tranche_common::compare::RowKey;
use tranche_common::job::ModeExt;
use tranche_common::plan::{TablePlan, TableSpec};
use tranche_common::sink::Mending;
use tranche_common::task::{MendRange, Outcome, Step};
use tranche_common::{Error, Result};
use tranche_proto::{DifferenceKind, Mode};

use super::{Comparison, Differences};
use crate::errands::outcome;

/// A repair does not move the watermark, so a row that it adds could be appended again.
pub(super) fn check_not_appended_later(spec: &TableSpec, differences: &Differences) -> Result<()> {
    let appends = spec.settings.incremental.is_some() && !spec.mode().is_merge();
    if appends && differences.values().flatten().any(|(kind, _)| *kind == DifferenceKind::Missing) {
        return Err(Error::invalid("it lacks rows that the next run may append, which a repair would double").advise(
            "Run the job first. Rows that are still missing then can be repaired by the same job without `incremental`",
        ));
    }
    Ok(())
}

impl Comparison<'_> {
    pub(super) async fn mending(&self, plan: &TablePlan) -> Result<Arc<Mending>> {
        let key = self.pairing.key.clone();
        if key.is_empty() {
            return Err(Error::invalid("it differs, and has no key by which to repair it")
                .advise("Name one with `mergeKeys`, or copy it again with `mode: truncate_insert`"));
        }
        if plan.spec().settings.incremental.is_some()
            && plan.spec().mode().is_merge()
            && plan.source.definition.engine == "files"
        {
            return Err(Error::invalid(
                "a merged drop of files holds a row's old versions too, so a repair could bring one back",
            )
            .advise("Repair from a job without `incremental`, whose `from` names only the files that count"));
        }
        let mut draft = plan.draft.clone();
        let mode = if self.pairing.is_indexed { Mode::MergeDirect } else { Mode::InsertDirect };
        (draft.spec.settings.mode, draft.must_stage) = (Some(mode.into()), false);
        draft.spec.entry.merge_keys = key.iter().map(|(name, _)| name.clone()).collect();
        (draft.spec.entry.before, draft.spec.entry.after) = Default::default();
        let target =
            outcome!(self.errands.ask(Step::Design(draft.clone().into())).await, Outcome::Targeted(target) => *target)?;
        Ok(Arc::new(Mending { plan: TablePlan { source: plan.source.clone(), draft, target }, key }))
    }

    async fn delete(&self, mending: &Arc<Mending>, keys: Vec<RowKey>) -> Result<()> {
        if keys.is_empty() {
            Ok(())
        } else {
            self.errands.ask(Step::Delete { mending: mending.clone(), keys }).await.map(drop)
        }
    }

    /// Gives the number of keys that it has rewritten or deleted.
    pub(super) async fn repair(&self, mending: &Arc<Mending>, differences: Differences, deletes: bool) -> Result<u64> {
        let (mut extra, mut wrong) = (Vec::new(), Vec::new());
        for (key, kinds) in differences {
            match kinds[..] {
                [(DifferenceKind::Extra, _)] => extra.extend(deletes.then_some(key)),
                _ => wrong.push(key),
            }
        }
        let deleted = extra.len();
        // Under a unique index an extra row is in nobody's place, but may hold a value that another needs. Without
        // one it may be the double of a true row, which rewriting that row removes.
        if self.pairing.is_indexed {
            self.delete(mending, std::mem::take(&mut extra)).await?;
        }
        let keys = Arc::new([&wrong[..], &extra].concat());
        let ranges = self.ranges[0].iter().filter(|_| !keys.is_empty()).map(|bounds| {
            let (mending, side) = (mending.clone(), self.pairing.sides[0].clone());
            ((), Step::Mend(Box::new(MendRange { mending, side, bounds: bounds.clone(), keys: keys.clone() })))
        });
        let (mut answers, mut found) = (self.errands.each(ranges.collect()), HashSet::new());
        while let Some(((), answer)) = answers.try_next().await? {
            found.extend(outcome!(Ok(answer), Outcome::Keys(keys) => keys)?);
        }
        extra.retain(|key| !found.contains(key));
        self.delete(mending, extra).await?;
        Ok((deleted + wrong.iter().filter(|key| found.contains(*key)).count()) as u64)
    }
}
