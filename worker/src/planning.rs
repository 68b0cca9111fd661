//! Answers the steps that plan tables, alone or several at a time.

use std::sync::Arc;

use tranche_common::Result;
use tranche_common::plan::TableSpec;
use tranche_common::sink::Sink;
use tranche_common::source::{Source, SourceTable};
use tranche_common::task::{Outcome, Step};
use tranche_common::watermark::Watermark;

pub async fn narrowed(
    source: &dyn Source,
    mut table: SourceTable,
    spec: &TableSpec,
    watermark: Option<&Watermark>,
) -> Result<Outcome> {
    if spec.settings.incremental.is_some() {
        source.narrow(&mut table, spec, watermark).await?;
    }
    Ok(Outcome::Inspected(table.into()))
}

pub async fn each(
    source: Result<Arc<dyn Source>>,
    sink: Result<Arc<dyn Sink>>,
    steps: &[Step],
) -> Result<Vec<Outcome>> {
    let Some(Step::Inspect { in_snapshot, .. }) = steps.first() else {
        let drafts = steps.iter().filter_map(|step| if let Step::Design(draft) = step { Some(&**draft) } else { None });
        let targets = sink?.design_all(&drafts.collect::<Vec<_>>()).await?;
        return Ok(targets.into_iter().map(|target| Outcome::Targeted(target.into())).collect());
    };
    let asked = steps.iter().filter_map(|step| match step {
        Step::Inspect { spec, watermark, .. } => Some((&**spec, watermark.as_ref())),
        _ => None,
    });
    let (source, (specs, watermarks)): (_, (Vec<_>, Vec<_>)) = (source?, asked.unzip());
    let mut outcomes = Vec::new();
    for (index, table) in source.inspect_all(&specs, *in_snapshot).await?.into_iter().enumerate() {
        outcomes.push(narrowed(&*source, table, specs[index], watermarks[index]).await?);
    }
    Ok(outcomes)
}
