//! `tablesFrom`: table entries that a query on the source gives.

use tranche_common::plan::TableSpec;
use tranche_common::task::{Outcome, Step};
use tranche_common::{Error, Result, job};
use tranche_proto::{Job, Table};

use crate::errands::{Errands, outcome};

/// The job with those entries after its own.
pub async fn whole_job(errands: &Errands) -> Result<Job> {
    let mut job = errands.job.clone();
    if job.tables_from.is_empty() {
        return Ok(job);
    }
    let spec =
        TableSpec { entry: Table { query: job.tables_from.clone(), ..Table::default() }, ..TableSpec::default() };
    let rows = outcome!(errands.first(Step::Fetch(spec.into())).await, Outcome::Fetched(rows) => rows);
    let tables = rows.and_then(job::read_tables).map_err(|error| error.context("`tablesFrom`"))?;
    job.tables.extend(tables);
    // No entry at all would mean every table.
    if job.tables.is_empty() {
        Err(Error::invalid("`tablesFrom` gives no row, so there is no table to copy"))
    } else {
        Ok(job)
    }
}
