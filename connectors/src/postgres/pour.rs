//! Moves staged rows into existing tables.

use tranche_common::Result;
use tranche_common::kind::Kind;
use tranche_common::schema::TableName;

use super::Postgres;
use super::catalog::Reference;
use crate::sql::pour::{Pour, not_valid, refused, would_orphan};
use crate::sql::{Session, join};

/// A small sample tells how many keys there are. The join gets the memory of a maintenance task, up to 256 MB.
const FOR_MERGING: &str = "SET LOCAL default_statistics_target = 10; \
    SELECT set_config('work_mem', least(setting::int, 262144)::text, true) FROM pg_settings \
    WHERE name = 'maintenance_work_mem' \
    AND least(setting::int, 262144) * 1024 > pg_size_bytes(current_setting('work_mem'))";

impl Postgres {
    pub async fn pour_layers(&mut self, layers: &[Vec<Pour<'_>>]) -> Result<Vec<String>> {
        let emptied: Vec<_> =
            layers.iter().flatten().filter(|pour| pour.empties()).map(|pour| &pour.route.target).collect();
        // `TRUNCATE` refuses a table that is referred to, and `DELETE` would cascade. So the keys step aside.
        let mut lifted: Vec<(Reference, bool)> = Vec::new();
        for target in &emptied {
            let Some(table) = self.find_table(target).await? else { continue };
            let own = table.foreign_keys.into_iter().map(|reference| (reference, true));
            for (reference, is_own) in own.chain(table.children.into_iter().map(|reference| (reference, false))) {
                let is_same =
                    |other: &Reference| other.child == reference.child && other.key.name == reference.key.name;
                match lifted.iter_mut().find(|(other, _)| is_same(other)) {
                    Some((_, child_is_emptied)) => *child_is_emptied |= is_own,
                    None if reference.owned => lifted.push((reference, is_own)),
                    None => {}
                }
            }
        }
        for (Reference { child, key, .. }, _) in &lifted {
            self.execute(&format!("ALTER TABLE {} DROP CONSTRAINT {}", Self::table(child), Self::quote(&key.name)))
                .await?;
        }
        if !emptied.is_empty() {
            let pours = layers.iter().flatten().filter(|pour| pour.empties());
            let truncate = format!("TRUNCATE {}", join(pours, ", ", |pour| pour.route.target_alone::<Self>()));
            self.execute(&truncate).await.map_err(|error| error.context("the target cannot be emptied"))?;
        }
        for layer in layers {
            self.pour_layer(layer).await?;
        }
        let mut warnings = Vec::new();
        for (Reference { child, key, sql, valid, .. }, child_is_emptied) in &lifted {
            if !self.add_foreign_key(child, &key.name, sql.trim_end_matches(" NOT VALID")).await?? {
                // Unless both tables are now as a live source gave them, the orphans would be this run's doing.
                if *valid && !(*child_is_emptied && emptied.contains(&&key.parent)) {
                    return Err(would_orphan(child, key));
                }
                warnings.push(format!("{}: {}", child.name, not_valid(key)));
            }
        }
        Ok(warnings)
    }

    /// Foreign keys are checked at a statement's end, so one statement can fill tables that refer to each other.
    async fn pour_layer(&mut self, layer: &[Pour<'_>]) -> Result<()> {
        let insert = |pour: &Pour| pour.insert::<Self>("OVERRIDING SYSTEM VALUE");
        let refused = |error| refused(&join(layer, ", ", |pour| format!("`{}`", pour.label)), error);
        for pour in layer.iter().filter(|pour| !pour.route.merge_keys.is_empty()) {
            let keys = pour.route.names().filter(|name| pour.route.merge_keys.contains(name));
            self.execute(&format!("{FOR_MERGING}; ANALYZE {} ({})", Self::table(pour.staging), Self::list(keys)))
                .await?;
        }
        if let [pour] = layer {
            // A table with rules takes no part in the statement below.
            if pour.route.merge_keys.is_empty() {
                return pour.check_count(self.execute(&insert(pour)).await.map_err(refused)?);
            } else if self.takes_merge(&pour.route.target).await? {
                let span = self.staged_span(pour).await?;
                return self.execute(&merge(pour, &span.unwrap_or_default())).await.map(drop).map_err(refused);
            }
        }
        let steps = join(layer.iter().enumerate(), ", ", |(index, pour)| {
            let update =
                pour.update::<Self>().map(|update| format!("updated{index} AS ({update}), ")).unwrap_or_default();
            format!("{update}inserted{index} AS ({} RETURNING 1)", insert(pour))
        });
        let counts =
            join(0..layer.len(), " UNION ALL ", |index| format!("SELECT {index}, count(*) FROM inserted{index}"));
        let rows = self.query(&format!("WITH {steps} {counts} ORDER BY 1"), &[]).await.map_err(refused)?;
        layer.iter().zip(&rows).try_for_each(|(pour, row)| pour.check_count(row.number(1).unwrap_or_default()))
    }

    /// A condition that spares the join the target's rows before the first staged key and after the last.
    async fn staged_span(&mut self, pour: &Pour<'_>) -> Result<Option<String>> {
        let [key] = &pour.route.merge_keys[..] else { return Ok(None) };
        if !pour.route.columns.iter().any(|column| column.name == *key && matches!(column.kind, Kind::Int { .. })) {
            return Ok(None);
        }
        // Old statistics can show the span as empty. The planner would then hold it, and search it for every row.
        self.defer("SET LOCAL enable_material = off").await?;
        let (key, staging) = (Self::quote(key), Self::table(pour.staging));
        let edges = self.query(&format!("SELECT min({key}), max({key}) FROM {staging}"), &[]).await?;
        let edge = |index| edges.first()?.optional(index).map(Self::literal);
        Ok(edge(0).zip(edge(1)).map(|(first, last)| format!("AND t.{key} BETWEEN {first} AND {last}")))
    }

    /// `MERGE` refuses rules, views and foreign tables, and treats hidden rows and inheritance in ways of its own.
    async fn takes_merge(&mut self, target: &TableName) -> Result<bool> {
        let is_plain = format!(
            "SELECT 1 FROM pg_class WHERE oid = {}::regclass AND relkind = 'r' \
             AND NOT (relhasrules OR relhassubclass OR relrowsecurity)",
            Self::literal(&Self::table(target))
        );
        Ok(self.version() >= 15 && self.value(&is_plain, &[]).await?.is_some())
    }
}

/// It joins the two tables once, where an update and an insert join them twice.
fn merge(pour: &Pour, span: &str) -> String {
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
