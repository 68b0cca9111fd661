//! From a job to a plan for each of its tables. It changes nothing.

mod configured;
mod preview;
mod reading;
mod resolve;
mod shape;

use std::collections::BTreeMap;

pub use preview::preview;
pub use reading::{cut_whole, for_comparing, for_reading};
pub use resolve::is_called;
pub use shape::RunFacts;
use tranche_common::embed::flatten;
use tranche_common::job::{JobExt, ModeExt};
use tranche_common::plan::{TablePlan, TableSpec};
use tranche_common::schema::TableName;
use tranche_common::sink::Abilities;
use tranche_common::source::{Entry, EntryKind, Listing};
use tranche_common::state::Store;
use tranche_common::task::{Outcome, Step};
use tranche_common::{Error, ErrorKind, Result, digest};
use tranche_proto::{Consistency, Job, Mode};

use crate::errands::{Errands, outcome};
use crate::watermarks;

/// What the two ends are, and which tables the job means.
pub struct Survey {
    pub listing: Listing,
    pub abilities: Abilities,
    pub specs: Vec<TableSpec>,
    pub uses_snapshot: bool,
    pub warnings: Vec<String>,
}

async fn list(errands: &Errands, job: &Job) -> Result<Listing> {
    let embeds = job.tables.iter().flat_map(|table| flatten(&table.embed)).map(|embed| &embed.from);
    let names = job.tables.iter().map(|table| &table.from).chain(embeds);
    let schemas = names.filter_map(|name| Some(name.split_once('.')?.0.to_owned()));
    let schemas = schemas.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    outcome!(errands.first(Step::List { schemas }).await, Outcome::Listed(listing) => listing)
}

/// `known` tables count as there, so that a run can be resumed after one of its finished tables was dropped.
pub async fn survey(errands: &Errands, known: &[TableName]) -> Result<Survey> {
    let job = &configured::whole_job(errands).await?;
    let (listing, abilities) = tokio::join!(list(errands, job), errands.first(Step::Probe));
    let (mut listing, abilities) = (listing?, outcome!(abilities, Outcome::Probed(abilities) => abilities)?);
    errands.check_route().await?;
    for name in known {
        if !listing.entries.iter().any(|entry| entry.name == *name) {
            listing.entries.push(Entry::new(name.clone(), EntryKind::Table));
        }
    }
    let (specs, mut warnings) = resolve::tables(job, &listing, &abilities)?;
    warnings.extend(listing.warnings.iter().chain(&abilities.warnings).cloned());
    warnings.dedup();
    let uses_snapshot = match job.consistency() {
        Consistency::Snapshot => true,
        Consistency::None => false,
        Consistency::Auto | Consistency::Unspecified => listing.free_snapshots,
    };
    Ok(Survey { listing, abilities, specs, uses_snapshot, warnings })
}

pub struct Planner<'a> {
    pub errands: &'a Errands,
    pub store: &'a (dyn Store + 'static),
    pub survey: &'a Survey,
    pub facts: RunFacts,
    /// Differs between all starts of a run, so that no table's tag comes twice.
    pub incarnation: u32,
    /// The run's `before` is yet to run, and may change the targets.
    pub awaits_before: bool,
}

fn has_label<T>(spec: &TableSpec, planned: Result<T>) -> Result<Result<T>> {
    match planned {
        Err(error) if error.kind == ErrorKind::Invalid => Err(error.context(&spec.from_label)),
        planned => Ok(planned),
    }
}

impl Planner<'_> {
    /// A mistake in the job fails the whole. Any other fault fails only its table.
    pub async fn plan(&self, specs: &[TableSpec]) -> Result<Vec<Result<TablePlan>>> {
        let in_snapshot = self.survey.uses_snapshot;
        let (mut steps, mut unmarked, mut plans) = (Vec::new(), Vec::new(), Vec::new());
        for spec in specs {
            let mut watermark = None;
            if spec.settings.incremental.is_some() {
                let stored = watermarks::load(self.store, &self.errands.job, spec).await?;
                unmarked.extend(stored.is_none().then_some(&spec.to));
                watermark = Some(stored.unwrap_or_default());
            }
            steps.push(Step::Inspect { spec: Box::new(spec.clone()), in_snapshot, watermark });
        }
        for (spec, answer) in specs.iter().zip(self.errands.in_bundles(steps).await) {
            let plan = outcome!(answer, Outcome::Inspected(source) => *source).and_then(|source| {
                let mut draft = shape::draft(spec, &source, self.survey, &self.facts)?;
                draft.tag = digest(&format!("{} {} {}", self.facts.run, self.incarnation, spec.to));
                draft.parallel = self.errands.job.slots();
                Ok(TablePlan { source, draft, ..TablePlan::default() })
            });
            plans.push(has_label(spec, plan)?);
        }
        self.design(&mut plans, |_| true).await?;
        // Rows that go straight in could come before the rows that they refer to.
        let refers_to_job = |plan: &TablePlan| {
            !plan.draft.is_staged()
                && !plan.target.creates
                && plan.target.parents.iter().any(|parent| self.spec_of(parent).is_some())
        };
        let mut restaged = Vec::new();
        for plan in plans.iter_mut().flatten() {
            let is_mixed = !plan.draft.is_staged() && plan.target.holds_rows && self.survey.abilities.has_sql();
            let warning = match () {
                () if refers_to_job(plan) => {
                    "it refers to a table of this job, so its rows are staged and published together"
                }
                () if is_mixed && plan.spec().compares_content() => {
                    "its rows are staged, to be compared apart from the target's"
                }
                () => continue,
            };
            plan.draft.must_stage = true;
            plan.draft.warnings.push(warning.into());
            restaged.push(plan.draft.tag.clone());
        }
        self.design(&mut plans, |plan| restaged.contains(&plan.draft.tag)).await?;
        let sources: BTreeMap<_, _> = plans.iter().flatten().map(|plan| (&plan.source.place, plan.spec())).collect();
        for plan in plans.iter().flatten() {
            let spec = plan.spec();
            if plan.target.knows_job && plan.target.holds_rows && unmarked.contains(&&spec.to) {
                let cause = format!(
                    "`{}` holds earlier runs of this job, and the state has no watermark for it",
                    spec.to_label
                );
                return Err(Error::invalid(cause).advise(
                    "Name the `--state` that they used, or say where to go on with `tranche watermark set`, \
                     or append every row again after `tranche watermark reset`",
                ));
            }
            self.check(plan, sources.get(&plan.target.place).copied())
                .map_err(|error| error.context(&plan.spec().from_label))?;
        }
        Ok(plans)
    }

    fn spec_of(&self, target: &TableName) -> Option<&TableSpec> {
        self.survey.specs.iter().find(|spec| spec.to == *target)
    }

    async fn design(&self, plans: &mut [Result<TablePlan>], chosen: impl Fn(&TablePlan) -> bool) -> Result<()> {
        let mut chosen: Vec<_> = plans.iter_mut().filter(|plan| plan.as_ref().is_ok_and(&chosen)).collect();
        let steps = chosen.iter().flat_map(|plan| plan.as_ref()).map(|plan| Step::Design(Box::new(plan.draft.clone())));
        let answers = self.errands.in_bundles(steps.collect()).await;
        for (slot, answer) in chosen.iter_mut().zip(answers) {
            let Ok(plan) = slot else { continue };
            match has_label(plan.spec(), outcome!(answer, Outcome::Targeted(target) => *target))? {
                Ok(target) => plan.target = target,
                Err(error) if self.awaits_before && error.kind == ErrorKind::Data => {}
                Err(error) => **slot = Err(error),
            }
        }
        Ok(())
    }

    /// `read_by`: the table of the job whose source is this plan's target.
    fn check(&self, plan: &TablePlan, read_by: Option<&TableSpec>) -> Result<()> {
        let spec = plan.spec();
        if let Some(read_by) = read_by.filter(|_| !plan.target.place.is_empty()) {
            let error = Error::invalid(format!("its target is the same table as the source `{}`", read_by.from_label));
            return Err(error.advise("Name another target with `to`, or another sink"));
        }
        let is_replaced = |table: &TableName| self.spec_of(table).is_some_and(|spec| spec.mode() == Mode::Replace);
        let kept: Vec<_> =
            plan.target.children.iter().filter(|child| !is_replaced(child)).map(|child| child.name.as_str()).collect();
        if spec.mode() == Mode::Replace && !kept.is_empty() {
            let error = Error::invalid(format!(
                "`replace` would drop the foreign keys of {} to `{}`",
                kept.join(", "),
                spec.to_label
            ));
            return Err(error.advise("Replace those tables in the same job, or use `truncate_insert` or `merge`"));
        }
        Ok(())
    }

    /// For a command that gave no mode.
    pub fn require_empty(&self, plan: &TablePlan) -> Result<()> {
        if !plan.target.holds_rows || plan.spec().settings.mode.is_some() {
            return Ok(());
        }
        let modes: Vec<_> = self.survey.abilities.modes.iter().map(|mode| mode.word()).collect();
        let error = Error::invalid(format!("the target `{}` already holds rows", plan.spec().to_label));
        Err(error.advise(format!("Say what becomes of them with `--mode`: {}", modes.join(", "))))
    }
}
