//! Joins staged rows to their target by the merge keys.

use tranche_common::Result;
use tranche_common::kind::Kind;
use tranche_common::schema::TableName;

use super::Postgres;
use crate::sql::pour::Pour;
use crate::sql::{Session, join};

/// The memory of a maintenance task, up to 128 MB, so that the join spills less.
const RAISE_MEMORY: &str = "SELECT set_config('work_mem', kilobytes::text, true) \
    FROM least(pg_size_bytes(current_setting('maintenance_work_mem')) / 1024, 131072) kilobytes \
    WHERE kilobytes * 1024 > pg_size_bytes(current_setting('work_mem'))";

impl Postgres {
    /// A small sample tells the planner how many keys there are.
    pub async fn sample_keys(&mut self, pour: &Pour<'_>) -> Result<()> {
        let keys = Self::list(pour.route.names().filter(|name| pour.route.merge_keys.contains(name)));
        let set = "SET LOCAL default_statistics_target TO";
        self.execute(&format!("{set} 10; ANALYZE {} ({keys}); {set} DEFAULT", Self::table(pour.staging)))
            .await
            .map(drop)
    }

    pub async fn merge(&mut self, pour: &Pour<'_>) -> Result<()> {
        let span = self.staged_span(pour).await?;
        self.defer(RAISE_MEMORY).await?;
        self.execute(&statement(pour, &span.unwrap_or_default())).await?;
        self.defer("SET LOCAL work_mem TO DEFAULT").await
    }

    /// A condition that spares the join the target's rows before the first staged key and after the last.
    async fn staged_span(&mut self, pour: &Pour<'_>) -> Result<Option<String>> {
        let [key] = &pour.route.merge_keys[..] else { return Ok(None) };
        if !pour.route.columns.iter().any(|column| column.name == *key && matches!(column.kind, Kind::Int { .. })) {
            return Ok(None);
        }
        let (key, staging) = (Self::quote(key), Self::table(pour.staging));
        let edges = self.query(&format!("SELECT min({key}), max({key}) FROM {staging}"), &[]).await?;
        let edge = |index| edges.first()?.optional(index).map(Self::literal);
        Ok(edge(0).zip(edge(1)).map(|(first, last)| format!("AND t.{key} BETWEEN {first} AND {last}")))
    }

    /// `MERGE` refuses rules, views and foreign tables, and treats hidden rows and inheritance in ways of its own.
    pub async fn takes_merge(&mut self, target: &TableName) -> Result<bool> {
        let is_plain = format!(
            "SELECT 1 FROM pg_class WHERE oid = {}::regclass AND relkind = 'r' \
             AND NOT (relhasrules OR relhassubclass OR relrowsecurity)",
            Self::literal(&Self::table(target))
        );
        Ok(self.version() >= 15 && self.value(&is_plain, &[]).await?.is_some())
    }
}

/// It joins the two tables once, where an update and an insert join them twice.
fn statement(pour: &Pour, span: &str) -> String {
    let Pour { route, staging, .. } = pour;
    let update =
        pour.assignments::<Postgres>().map(|assignments| format!("WHEN MATCHED THEN UPDATE SET {assignments}"));
    format!(
        "MERGE INTO {} AS t USING {} AS s ON {} {span} {} \
         WHEN NOT MATCHED THEN INSERT ({}) OVERRIDING SYSTEM VALUE VALUES ({})",
        Postgres::table(&route.target),
        Postgres::table(staging),
        route.keys_match::<Postgres>(),
        update.unwrap_or_default(),
        Postgres::list(route.names()),
        join(route.names(), ", ", |name| format!("s.{}", Postgres::quote(name))),
    )
}
