//! What can be told to be wrong with a job before anything is connected to.

use prost::Message;
use tranche_proto::{BadRowsPolicy, Job, Settings, Table, Variable};

use super::{JobExt, bytes_per_second, duration};
use crate::address::Address;
use crate::kind::Kind;
use crate::{Error, Result};

/// A job is stored as one record, and etcd takes none much larger.
const MAX_JOB_BYTES: usize = 512 << 10;
const MAX_PARALLEL_COPIES: u32 = 4096;

fn require(holds: bool, message: &str) -> Result<()> {
    if holds { Ok(()) } else { Err(Error::invalid(message)) }
}

pub fn check(job: &Job) -> Result<()> {
    require(job.encoded_len() <= MAX_JOB_BYTES, "the job is larger than 512 KiB. Name its tables by patterns")?;
    for (key, end) in [("source", &job.source), ("sink", &job.sink)] {
        let url = job.connection(end).url;
        require(!url.is_empty(), &format!("the job has no `{key}`. Give a URL, a path or a connection's name"))?;
        Address::parse(&url).map_err(|error| error.context(format!("`{key}`")))?;
    }
    require(!job.connection(&job.sink).read_only, "the sink's connection is marked `readOnly`")?;
    require((1..=MAX_PARALLEL_COPIES).contains(&job.slots()), "`parallelCopies` must be from 1 to 4096")?;
    if let Some(retry) = &job.retry {
        duration("interval", &retry.interval)?;
        duration("for", &retry.r#for)?;
    }
    if let Some(limits) = &job.limits {
        require(limits.rows_per_second != Some(0), "`rowsPerSecond` must be at least 1")?;
        bytes_per_second(limits)?;
    }
    job.settings.iter().try_for_each(check_settings)?;
    job.tables.iter().enumerate().try_for_each(|(index, table)| {
        let name = if table.from.is_empty() { format!("table {}", index + 1) } else { table.from.clone() };
        check_table(table).map_err(|error| error.context(name))
    })
}

fn check_table(table: &Table) -> Result<()> {
    require(table.from.is_empty() != table.query.is_empty(), "a table needs either `from` or `query`")?;
    let has_to = table.settings.as_ref().is_some_and(|settings| settings.to.is_some());
    require(table.query.is_empty() || has_to, "a `query` needs `to`, the name of its target")?;
    require(table.columns.is_empty() || table.exclude.is_empty(), "give either `columns` or `exclude`")?;
    require(table.rename.values().all(|name| !name.is_empty()), "`rename` gives a column an empty name")?;
    table.cast.values().try_for_each(|kind| kind.parse::<Kind>().map(drop))?;
    table.settings.iter().try_for_each(check_settings)
}

fn check_settings(settings: &Settings) -> Result<()> {
    require(settings.to.as_deref() != Some(""), "`to` is empty")?;
    require(settings.range_rows != Some(0), "`rangeRows` must be at least 1")?;
    require(settings.batch_rows != Some(0), "`batchRows` must be at least 1")?;
    settings.cast_types.values().try_for_each(|kind| kind.parse::<Kind>().map(drop))?;
    if let Some(bad_rows) = &settings.bad_rows {
        require(bad_rows.skip == 0 || bad_rows.policy() != BadRowsPolicy::Fail, "`badRows` is both `fail` and `skip`")?;
        require(
            bad_rows.skip == 0 || !bad_rows.log.is_empty(),
            "`badRows` needs `log`, a folder for the skipped rows",
        )?;
    }
    settings.add_columns.iter().try_for_each(|(name, added)| {
        let given = [added.value.is_some(), added.variable() != Variable::Unspecified, !added.column.is_empty()];
        let message = format!("the added column `{name}` needs one of `value`, `variable` and `column`");
        require(given.into_iter().filter(|given| *given).count() == 1, &message)
    })
}
