//! One table of a run: its record, its plan and its ranges.

use std::collections::BTreeMap;
use std::sync::Arc;

use tranche_common::Result;
use tranche_common::plan::{TablePlan, TableSpec};
use tranche_common::range::{Bounds, Cut, Progress, RangeId};
use tranche_common::sink::Delivery;
use tranche_common::source::SourceTable;

use crate::records::{Phase, RangeRecord, TableRecord, Totals};
use tranche_common::state::Write;

const PLAN_PAGE_BYTES: usize = 512 << 10;
const RANGE_BYTES: u64 = 128 << 20;
/// For a range that is in memory all at once: one of documents that cannot be paged.
const HELD_RANGE_BYTES: u64 = 8 << 20;
const PAGE_BYTES: u64 = 32 << 20;
/// A smaller range would cost more in set-up and small files than it gains in balance.
const FEWEST_RANGE_ROWS: u64 = 50_000;
const MOST_RANGE_FILES: usize = 250;
const RANGE_FILE_BYTES: u64 = 16 << 20;
/// Each slot gets a range for so much of the table, up to the most. Every range starts with round trips.
const TABLE_BYTES_FOR_A_ROUND: u64 = 32 << 20;
const MOST_ROUNDS: u64 = 4;

pub struct Table {
    key: String,
    pub record: TableRecord,
    /// Empty while the table is unplanned, and once it is done.
    pub plan: Arc<TablePlan>,
    /// The plan without its lists of files, which would burden every task.
    pub brief: Arc<TablePlan>,
    pub ranges: BTreeMap<RangeId, RangeRecord>,
    /// The sink was prepared since the run last started.
    pub prepared: bool,
    /// How often the sink was found to have lost rows, in the same time.
    pub reopened: u32,
}

pub struct Sizes {
    pub range_rows: u64,
    pub page_rows: u64,
}

impl Sizes {
    pub fn of(plan: &TablePlan, slots: u32) -> Self {
        Self::of_table(&plan.source, plan.spec(), slots)
    }

    pub fn of_table(table: &SourceTable, spec: &TableSpec, slots: u32) -> Self {
        let (settings, width) = (&spec.settings, table.row_bytes.max(1));
        // A range may write only so many files.
        let makes_many_files = !spec.partition_by().is_empty()
            || settings.write_as.as_ref().is_some_and(|keys| keys.max_rows_per_file.is_some());
        let fewest_rounds = if makes_many_files { MOST_ROUNDS } else { 1 };
        let rounds = (table.rows.saturating_mul(width) / TABLE_BYTES_FOR_A_ROUND).clamp(fewest_rounds, MOST_ROUNDS);
        let share = table.rows.div_ceil(rounds * u64::from(slots));
        let is_held_whole = !table.embedded.is_empty() && !table.access.unique;
        let range_bytes = if is_held_whole { HELD_RANGE_BYTES } else { RANGE_BYTES };
        Self {
            range_rows: settings.range_rows.unwrap_or((range_bytes / width).min(share.max(FEWEST_RANGE_ROWS))).max(1),
            page_rows: settings.batch_rows.unwrap_or(PAGE_BYTES / width).max(1),
        }
    }
}

/// Deals files out in order. A table with no key takes them all in one range.
fn ranges_of_files(table: &SourceTable, range_rows: u64) -> Vec<RangeRecord> {
    let (mut ranges, mut rows, mut bytes) = (vec![RangeRecord::default()], 0, 0);
    for piece in &table.pieces {
        let is_full = ranges.last().is_some_and(|range| range.bounds.pieces.len() >= MOST_RANGE_FILES);
        if (is_full || rows >= range_rows || bytes >= RANGE_FILE_BYTES) && !table.access.key.is_empty() {
            ranges.push(RangeRecord::default());
            (rows, bytes) = (0, 0);
        }
        (rows, bytes) = (rows + piece.rows, bytes + piece.bytes);
        ranges.last_mut().into_iter().for_each(|range| range.bounds.pieces.push(piece.clone()));
    }
    ranges
}

/// Ranges that cover the table whatever it holds.
pub fn first_ranges(table: &SourceTable, range_rows: u64) -> Vec<RangeRecord> {
    if table.definition.engine == "files" {
        return ranges_of_files(table, range_rows);
    }
    let access = &table.access;
    // A range that cannot be handed back is not left to an estimate.
    let is_large = table.rows > range_rows || !access.unique;
    let values = RangeRecord { uncut: is_large && !access.key.is_empty(), ..RangeRecord::default() };
    let nulls = RangeRecord { bounds: Bounds { nulls: true, ..Bounds::default() }, ..RangeRecord::default() };
    [values].into_iter().chain(access.key.iter().any(|key| key.nullable).then_some(nulls)).collect()
}

/// The ranges that take a cut range's place.
pub fn pieces(bounds: &Bounds, cuts: &[Cut]) -> Vec<RangeRecord> {
    let mut low = bounds.low.clone();
    let highs = cuts.iter().take(cuts.len().saturating_sub(1)).map(|cut| cut.high.clone()).chain([bounds.high.clone()]);
    let pieces = highs.enumerate().map(|(index, high)| RangeRecord {
        bounds: Bounds { low: std::mem::replace(&mut low, high.clone()), high, ..bounds.clone() },
        uncut: cuts.len() > 1 && cuts[index].again,
        progress: Progress::default(),
    });
    pieces.collect()
}

impl Table {
    pub fn new(key: String, record: TableRecord) -> Self {
        Self {
            key,
            record,
            plan: Arc::default(),
            brief: Arc::default(),
            ranges: BTreeMap::new(),
            prepared: false,
            reopened: 0,
        }
    }

    /// `parts` are the records below the table's key, in order.
    pub fn load(key: String, record: TableRecord, parts: &[(String, Vec<u8>)]) -> Result<Self> {
        let mut table = Self::new(key, record);
        if table.record.phase == Phase::Done || table.record.plan_version == 0 {
            return Ok(table);
        }
        let (plan_key, range_key) = (table.plan_key(), format!("{}/range/", table.key));
        let pages = parts.iter().filter(|(key, _)| key.starts_with(&plan_key)).enumerate();
        let pages =
            pages.take_while(|(page, (key, _))| *key == format!("{plan_key}{page:04}")).map(|(_, (_, page))| &page[..]);
        table.keep_plan(serde_json::from_slice(&pages.collect::<Vec<_>>().concat())?);
        table.record.totals = Totals { estimated: table.plan.source.rows, ..Totals::default() };
        for (key, value) in parts {
            let id = key.strip_prefix(&range_key).and_then(|id| id.parse().ok());
            if let Some(id) = id.filter(|id| (table.record.first_range..table.record.next_range).contains(id)) {
                table.put_range(id, Some(serde_json::from_slice(value)?));
            }
        }
        Ok(table)
    }

    fn keep_plan(&mut self, plan: TablePlan) {
        let source = SourceTable { pieces: Vec::new(), delta: None, ..plan.source.clone() };
        self.brief = Arc::new(TablePlan { source, draft: plan.draft.clone(), target: plan.target.clone() });
        self.plan = Arc::new(plan);
    }

    fn plan_key(&self) -> String {
        format!("{}/plan/{}/", self.key, self.record.plan_version)
    }

    pub fn save(&self) -> Write {
        Write::json(self.key.clone(), &self.record)
    }

    pub fn delete(&self) -> impl Iterator<Item = Vec<Write>> + use<> {
        [vec![Write::Delete(self.key.clone())]].into_iter().chain(self.delete_parts())
    }

    /// Takes several changes, so the table's record must have switched its parts off. A million ranges in one
    /// would stall etcd for longer than the leader's lease.
    pub fn delete_parts(&self) -> Vec<Vec<Write>> {
        // A slice is the 10,000 ids that differ in their last four digits.
        let slices = (0..self.record.next_range / 10_000).map(|slice| format!("{}/range/{slice:06}", self.key));
        slices.chain([format!("{}/", self.key)]).map(|prefix| vec![Write::DeletePrefix(prefix)]).collect()
    }

    /// The changes take effect when the table's record is saved after them.
    pub fn set_plan(&mut self, plan: TablePlan) -> Vec<Vec<Write>> {
        self.record.plan_version += 1;
        self.record.spec = plan.spec().clone();
        self.record.totals.estimated = plan.source.rows;
        let (key, text) = (self.plan_key(), serde_json::to_vec(&plan).unwrap_or_default());
        self.keep_plan(plan);
        let pages = text
            .chunks(PLAN_PAGE_BYTES)
            .enumerate()
            .map(|(page, text)| Write::Put(format!("{key}{page:04}"), text.to_vec()));
        // A gap ends the plan, for a crash may have left more pages of this version than are written now.
        let pages: Vec<_> = pages.collect();
        let stale = Write::Delete(format!("{key}{:04}", pages.len()));
        pages.into_iter().chain([stale]).map(|write| vec![write]).collect()
    }

    /// Forgets all that was copied. Takes effect when the table's record is saved.
    pub fn reset(&mut self) {
        let TableRecord { spec, plan_version, next_range, recopies, earlier, .. } = std::mem::take(&mut self.record);
        self.record = TableRecord {
            spec,
            plan_version,
            first_range: next_range,
            next_range,
            recopies,
            earlier,
            ..TableRecord::default()
        };
        self.ranges.clear();
        self.prepared = false;
    }

    /// Sets or removes a range, and keeps the totals.
    pub fn put_range(&mut self, id: RangeId, range: Option<RangeRecord>) -> Write {
        let key = format!("{}/range/{id:010}", self.key);
        let write = range.as_ref().map_or_else(|| Write::Delete(key.clone()), |range| Write::json(key.clone(), range));
        let counts = |range: Option<&RangeRecord>| {
            range.map_or([0; 5], |RangeRecord { progress, .. }| {
                [1, progress.end.is_some().into(), progress.read, progress.written, progress.skipped]
            })
        };
        let (old, new) = (counts(self.ranges.get(&id)), counts(range.as_ref()));
        let Totals { ranges, ranges_done, read, written, skipped, .. } = &mut self.record.totals;
        for (index, total) in [ranges, ranges_done, read, written, skipped].into_iter().enumerate() {
            *total = *total + new[index] - old[index];
        }
        match range {
            Some(range) => self.ranges.insert(id, range),
            None => self.ranges.remove(&id),
        };
        write
    }

    /// Takes effect when the table's record is saved.
    pub fn add_range(&mut self, range: RangeRecord) -> (RangeId, Write) {
        let id = self.record.next_range;
        self.record.next_range += 1;
        (id, self.put_range(id, Some(range)))
    }

    pub fn delivery(&self) -> Delivery {
        let ranges = self.ranges.iter().map(|(id, range)| (*id, range.progress.clone())).collect();
        Delivery { plan: self.brief.clone(), ranges, replaces: self.record.replaces.clone() }
    }

    pub fn is_failed(&self) -> bool {
        self.record.error.is_some()
    }

    pub fn is_copied(&self) -> bool {
        self.record.totals.ranges_done == self.record.totals.ranges
    }

    pub fn will_read(&self) -> bool {
        let (phase, is_compared) = (self.record.phase, self.record.spec.compares_content());
        !self.is_failed()
            && (phase < Phase::Copy
                || phase == Phase::Copy && !self.is_copied()
                || is_compared && phase <= Phase::Verify)
    }

    /// Rows may have moved between the reads of a table that has no key.
    pub fn needs_fingerprint(&self) -> bool {
        self.plan.source.access.positional && self.record.read_under.unwrap_or(0) == 0
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_table_is_deleted_in_slices_with_its_record_first() {
        let mut table = Table::new("t".into(), TableRecord::default());
        let mut stored = vec!["t".to_owned(), "t/plan/1/0000".to_owned()];
        for _ in 0..25_000 {
            let (_, Write::Put(key, _)) = table.add_range(RangeRecord::default()) else { panic!() };
            stored.push(key);
        }
        let removed = table.delete().map(|change| {
            let covers = |key: &mut String| match &change[..] {
                [Write::Delete(own)] => key == own,
                [Write::DeletePrefix(prefix)] => key.starts_with(prefix),
                other => panic!("{other:?}"),
            };
            stored.extract_if(.., covers).count()
        });
        assert_eq!(removed.collect::<Vec<_>>(), [1, 10_000, 10_000, 5001]);
    }

    #[test]
    fn a_larger_table_gives_each_slot_more_ranges() {
        let ranges = [60_000, 500_000, 1_000_000, 4_000_000, 100_000_000].map(|rows| {
            let table = SourceTable { rows, row_bytes: 100, ..SourceTable::default() };
            rows.div_ceil(Sizes::of_table(&table, &TableSpec::default(), 4).range_rows)
        });
        assert_eq!(ranges, [2, 4, 8, 16, 75]);
    }

    #[test]
    fn ranges_stay_small_where_each_makes_many_files() {
        let (table, mut spec) =
            (SourceTable { rows: 600_000, row_bytes: 100, ..Default::default() }, TableSpec::default());
        spec.settings.write_as.get_or_insert_default().max_rows_per_file = Some(25);
        assert_eq!(Sizes::of_table(&table, &spec, 4).range_rows, FEWEST_RANGE_ROWS);
    }
}
