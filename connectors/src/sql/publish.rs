//! Makes a group of tables visible. Where DDL can be rolled back this is one transaction. Where it cannot,
//! the poured rows commit with their receipts, and the names show which swaps have happened.

use tranche_common::sink::{Delivery, Published};
use tranche_common::{Error, Result, crash};
use tranche_proto::Mode;

use super::bundle::{self, Standing};
use super::pour::Pour;
use super::receipts::{FIRST_BEFORE, POURED, Receipts, SWAPPING};
use super::{Route, Writes, hooks};

pub async fn publish<S: Writes>(session: &mut S, layers: &[Vec<Delivery>], may_wait: bool) -> Result<Published> {
    let routes = layers.iter().flatten().map(|table| Route::of(&table.plan)).collect::<Result<Vec<_>>>()?;
    let tables = layers.iter().enumerate().flat_map(|(layer, tables)| tables.iter().map(move |table| (layer, table)));
    let tables: Vec<_> = tables.zip(&routes).map(|((layer, table), route)| (layer, table, route)).collect();
    let tags: Vec<_> = tables.iter().map(|(_, table, route)| (table.plan.draft.tag.as_str(), *route)).collect();
    session.begin_for_all(&tags).await?;
    if !may_wait {
        session.refuse_to_wait().await?;
    }
    let mut pours: Vec<Vec<Pour>> = layers.iter().map(|_| Vec::new()).collect();
    let (mut swaps, mut receipts_due, mut displaced) = (Vec::new(), Vec::new(), Vec::new());
    for &(layer, table, route) in &tables {
        let draft = &table.plan.draft;
        match bundle::standing(session, draft, route).await? {
            Some(Standing::Staged) => swaps.push((draft, route.loaded())),
            Some(Standing::Displaced) => displaced.push(draft.tag.clone()),
            Some(Standing::Published) | None => {}
        }
        let Some(receipts) = route.receipts.as_ref().map(Receipts::new::<S>) else { continue };
        let ledger = receipts.read(session).await?;
        if ledger.has(POURED) {
            continue;
        }
        if !ledger.lost(table)?.is_empty() {
            session.rollback().await?;
            return Ok(Published::Lost);
        }
        let Some(staging) = &route.staging else { continue };
        // A swap that has happened left no staging table.
        if !session.exists(staging).await? {
            // An earlier attempt's commit may have landed since the ledger was read.
            if !route.swaps || receipts.step(session, SWAPPING).await?.is_none() {
                return Err(Error::changed(format!("`{staging}` was dropped from the sink during the run")));
            }
        // Another run may have created the target meanwhile, and then its rows must stay.
        } else if route.swaps && (draft.spec.mode() == Mode::Replace || !session.exists(&route.target).await?) {
            swaps.push((draft, staging));
            receipts_due.extend((!ledger.has(SWAPPING)).then_some(receipts));
        } else {
            session.make_durable(&receipts.table).await?;
            for (id, sql) in (0..).map(|index| FIRST_BEFORE - index).zip(draft.spec.before()) {
                hooks::run_within(session, &receipts, id, sql).await?;
                session.begin(&draft.tag, None).await?;
            }
            let expected = draft.spec.counts_rows().then(|| table.written());
            pours[layer].push(Pour {
                route,
                staging,
                receipts,
                mode: draft.spec.mode(),
                label: &draft.spec.to_label,
                expected,
            });
        }
    }
    if !displaced.is_empty() {
        session.rollback().await?;
        return Ok(Published::Displaced { tags: displaced });
    }
    let mut warnings = Vec::new();
    pours.retain(|layer| !layer.is_empty());
    if !pours.is_empty() {
        warnings = session.pour(&pours).await?;
    }
    for pour in pours.iter().flatten() {
        pour.receipts.add(session, POURED, "").await?;
    }
    for receipts in &receipts_due {
        receipts.add(session, SWAPPING, "").await?;
    }
    crash::point("publish-poured");
    warnings.extend(session.install(&swaps).await?);
    crash::point("publish-swapped");
    let counted = routes.iter().filter(|route| route.has_counters());
    session.look_ahead(&counted.map(|route| &route.target).collect::<Vec<_>>()).await?;
    for (_, table, route) in &tables {
        let label = &table.plan.spec().to_label;
        warnings.extend(
            session.complete(&table.plan, route).await?.into_iter().map(|warning| format!("{label}: {warning}")),
        );
    }
    session.commit().await?;
    Ok(Published::Done { warnings })
}
