//! Reads one page.

use futures::TryStreamExt;
use sqlx::AssertSqlSafe;
use sqlx::sqlite::SqliteRow;
use tranche_common::Result;
use tranche_common::batch::{Batcher, Lane, source_lanes};
use tranche_common::kind::Kind;
use tranche_common::range::{Bounds, Key};
use tranche_common::source::SourceTable;
use tranche_common::value::Value;
use xxhash_rust::xxh3::xxh3_64_with_seed;

use super::connect::failed;
use super::{Sqlite, values};
use crate::sql::select::Selection;
use crate::sql::{Session, join};

/// One field for each lane, then the key's.
fn fields(selection: &Selection<'_, Sqlite>, lanes: &[Lane]) -> String {
    let columns =
        source_lanes(lanes).map(|(_, column, _)| Sqlite::quote(&selection.table.definition.columns[column].name));
    let fields = columns.chain(selection.key.iter().map(|key| key.sql.clone())).chain(["1".to_owned()]);
    join(fields.enumerate(), ", ", |(index, sql)| format!("{sql} AS _tranche_{index}"))
}

/// Of the row's values and its rowid.
fn fingerprint(row: &SqliteRow) -> Result<u64> {
    (0..sqlx::Row::len(row))
        .try_fold(0, |hash, index| Ok(xxh3_64_with_seed(&values::tagged(&values::get(row, index)?).to_bytes(), hash)))
}

impl Sqlite {
    pub async fn read_page(
        &mut self,
        selection: &Selection<'_, Self>,
        limit: Option<u64>,
        out: &mut Batcher,
    ) -> Result<(u64, Option<Key>)> {
        let sql = AssertSqlSafe(selection.query(&fields(selection, out.lanes()), limit));
        let lanes: Vec<_> =
            source_lanes(out.lanes()).map(|(index, _, lane)| (index, *lane.wanted() == Kind::Native)).collect();
        let key = |row: &SqliteRow| {
            (0..selection.key.len()).map(|part| values::key_part(values::get(row, lanes.len() + part)?)).collect()
        };
        let cursor = |row: &SqliteRow| limit.map(|_| -> Result<Key> { key(row) }).transpose();
        let mut rows = sqlx::query_with(sql, values::bind_key(&selection.parameters)?).fetch(&mut self.connection);
        let (mut count, mut last) = (0, None);
        while let Some(row) = rows.try_next().await.map_err(failed)? {
            let mut bytes = 0;
            for (index, &(lane, is_native)) in lanes.iter().enumerate() {
                let value = values::get(&row, index)?;
                bytes += if let Value::Text(text) | Value::Bytes(text) = &value { text.len() + 4 } else { 8 };
                out.push(lane, &if is_native { values::tagged(&value) } else { value });
            }
            if selection.table.access.positional {
                out.add_fingerprint(fingerprint(&row)?);
            }
            count += 1;
            if out.end_row(bytes) {
                out.send(cursor(&row)?).await?;
            }
            last = Some(row);
        }
        drop(rows);
        let cursor = last.map(|row| cursor(&row)).transpose()?.flatten();
        out.send(cursor.clone()).await?;
        Ok((count, cursor))
    }

    pub async fn sum_fingerprints(&mut self, table: &SourceTable, lanes: &[Lane]) -> Result<u64> {
        let selection = Selection::new(table, &Bounds::default());
        let rows =
            sqlx::query(AssertSqlSafe(selection.query(&fields(&selection, lanes), None))).fetch(&mut self.connection);
        rows.map_err(failed).try_fold(0u64, |sum, row| async move { Ok(sum.wrapping_add(fingerprint(&row)?)) }).await
    }
}
