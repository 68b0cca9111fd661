//! Plans one table for a client that takes its rows as Arrow, with no sink.

use std::sync::Arc;

use tranche_common::kind::Kind;
use tranche_common::plan::{TablePlan, Target, TargetColumn};
use tranche_common::range::Bounds;
use tranche_common::sink::Abilities;
use tranche_common::source::Access;
use tranche_common::task::{Outcome, Step};
use tranche_common::{Error, Result};
use tranche_proto::Mode;

use super::{RunFacts, Survey, list, resolve, shape};
use crate::actor::wall_clock;
use crate::errands::{Errands, outcome};
use crate::records::RunRecord;
use crate::scheduler::{Sizes, first_ranges, pieces};

const BATCH_ROWS: u64 = 8192;

/// The kind in which any Arrow library holds a value.
fn plain(kind: &Kind) -> Kind {
    match kind {
        Kind::Verbatim | Kind::Text { .. } => Kind::TEXT,
        Kind::List(element) => Kind::List(plain(element).into()),
        other => other.clone(),
    }
}

pub async fn for_reading(errands: &Errands) -> Result<(Arc<TablePlan>, Vec<Bounds>)> {
    let listing = list(errands).await?;
    let abilities =
        Abilities { engine: "arrow".into(), modes: vec![Mode::Insert], files: true, ..Abilities::default() };
    let (specs, warnings) = resolve::tables(&errands.job, &listing, &abilities)?;
    let survey = Survey { listing, abilities, specs, uses_snapshot: false, warnings };
    let [spec] = &survey.specs[..] else {
        return Err(Error::invalid(format!("a flight is one table, and this job has {}", survey.specs.len())));
    };
    if spec.skippable_rows() > 0 {
        return Err(Error::invalid("a flight skips no rows. Leave them out with `where`"));
    }
    let inspect = Step::Inspect { spec: Box::new(spec.clone()), in_snapshot: false };
    let mut source = outcome!(errands.ask(inspect).await, Outcome::Inspected(source) => *source)?;
    // Rows can move between the reads of two ranges, and nothing here would notice.
    if source.access.positional {
        source.access = Access::default();
    }
    let facts = RunFacts::of(&RunRecord { started_at: wall_clock(), ..RunRecord::default() });
    let draft = shape::draft(spec, &source, &survey, &facts)?;
    let columns = draft.definition.columns.iter().enumerate().map(|(feed, column)| TargetColumn {
        feed,
        name: column.name.clone(),
        kind: plain(&column.kind),
        type_name: String::new(),
        nullable: column.nullable || column.kind.is_dated(),
    });
    let target = Target { columns: columns.collect(), batch_rows: BATCH_ROWS, ..Target::default() };
    let plan = Arc::new(TablePlan { source, draft, target });
    let (mut open, mut ranges, rows) = (first_ranges(&plan, 1), Vec::new(), Sizes::of(&plan, 1).range_rows);
    while let Some(range) = open.pop() {
        if range.uncut {
            let split = Step::Split { plan: plan.clone(), bounds: range.bounds.clone(), rows };
            let cuts = outcome!(errands.ask(split).await, Outcome::Cut(cuts) => cuts)?;
            open.extend(pieces(&range.bounds, &cuts).into_iter().rev());
        } else {
            ranges.push(range.bounds);
        }
    }
    Ok((plan, ranges))
}
