//! Applies a job's `columns`, `exclude`, `rename`, `cast`, `names` and `addColumns` to a source's table.

use tranche_common::batch::Origin;
use tranche_common::job::{ModeExt, apply_names};
use tranche_common::kind::Kind;
use tranche_common::plan::{Draft, Feed, TableSpec};
use tranche_common::schema::{Column, DefaultValue, Definition, ForeignKey, Index, IndexPart, position_of};
use tranche_common::source::{FILE_PATH_COLUMN, SourceTable};
use tranche_common::{Error, Result};
use tranche_proto::{AddedColumn, Variable};

use super::Survey;
use crate::records::{Millis, RunRecord};

/// What `addColumns` can ask of a run.
pub struct RunFacts {
    pub run: String,
    job_key: String,
    job_name: String,
    started_at: Millis,
}

impl RunFacts {
    pub fn of(record: &RunRecord) -> Self {
        Self {
            run: record.id.clone(),
            job_key: record.job_key.clone(),
            job_name: record.job.name.clone(),
            started_at: record.started_at,
        }
    }
}

/// The value that a job's map gives for a column, whose name may be spelt in another case.
fn value_for<'a>(
    map: &'a std::collections::BTreeMap<String, String>,
    definition: &Definition,
    name: &str,
) -> Option<&'a String> {
    let stands_for = |key: &&String| key.to_lowercase() == name.to_lowercase() && definition.column(key).is_none();
    map.get(name).or_else(|| map.get(map.keys().find(stands_for)?))
}

/// What a source's column is called in the target. `None`: it is not copied.
fn target_name(spec: &TableSpec, definition: &Definition, name: &str) -> Option<String> {
    let is_in = |names: &[String]| {
        names.iter().any(|given| {
            given == name || given.to_lowercase() == name.to_lowercase() && definition.column(given).is_none()
        })
    };
    let is_copied = (spec.entry.columns.is_empty() || is_in(&spec.entry.columns)) && !is_in(&spec.entry.exclude);
    is_copied.then(|| {
        value_for(&spec.entry.rename, definition, name)
            .cloned()
            .unwrap_or_else(|| apply_names(spec.settings.names(), name))
    })
}

fn cast_of(spec: &TableSpec, definition: &Definition, column: &Column) -> Result<Option<Kind>> {
    let squeeze = |text: &str| text.to_lowercase().replace(' ', "");
    let by_type = |type_name: &str| {
        spec.settings.cast_types.iter().find(|(key, _)| squeeze(key) == squeeze(type_name)).map(|(_, cast)| cast)
    };
    let cast = value_for(&spec.entry.cast, definition, &column.name).or_else(|| by_type(&column.type_name));
    cast.or_else(|| by_type(column.type_name.split('(').next()?)).map(|cast| cast.parse()).transpose()
}

fn copied(spec: &TableSpec, definition: &Definition, index: usize, name: String) -> Result<(Column, Feed)> {
    let mut column = Column { name, ..definition.columns[index].clone() };
    let cast = cast_of(spec, definition, &definition.columns[index])?;
    if let Some(kind) = cast.clone() {
        column.counter &= matches!(kind, Kind::Int { .. });
        column.default = column.default.filter(|default| {
            !matches!(default, DefaultValue::Now | DefaultValue::RandomUuid)
                || kind.is_dated() == column.kind.is_dated()
        });
        (column.kind, column.type_name, column.native) = (kind, String::new(), None);
    }
    Ok((column, Feed { origin: Origin::Column(index), cast }))
}

fn added(
    spec: &TableSpec,
    source: &Definition,
    facts: &RunFacts,
    name: &str,
    added: &AddedColumn,
) -> Result<(Column, Feed)> {
    if !added.column.is_empty() {
        let (column, feed) = copied(spec, source, source.find(&added.column, "addColumns")?, name.to_owned())?;
        return Ok((Column { counter: false, generated: false, default: None, updates_itself: false, ..column }, feed));
    }
    if added.variable() == Variable::FilePath {
        let index = source.columns.iter().position(|column| column.name == FILE_PATH_COLUMN);
        let origin = Origin::Column(index.ok_or_else(|| Error::invalid("`filePath` needs files as the source"))?);
        return Ok((Column::new(name, Kind::TEXT), Feed { origin, cast: None }));
    }
    let started_at = chrono::DateTime::from_timestamp_millis(facts.started_at as i64).unwrap_or_default();
    let (text, kind) = match added.variable() {
        Variable::RunId => (facts.run.clone(), Kind::TEXT),
        Variable::JobName => (facts.job_name.clone(), Kind::TEXT),
        Variable::Table => (spec.from_label.clone(), Kind::TEXT),
        Variable::StartedAt => (started_at.format("%F %T+00").to_string(), Kind::TimestampTz { digits: 6 }),
        Variable::Unspecified | Variable::FilePath => (added.value.clone().unwrap_or_default(), Kind::TEXT),
    };
    Ok((Column::new(name, kind), Feed { origin: Origin::Constant(text), cast: None }))
}

fn index(spec: &TableSpec, source: &Definition, index: &Index) -> Option<Index> {
    let parts = index
        .parts
        .iter()
        .map(|part| Some(IndexPart { column: target_name(spec, source, &part.column)?, ..part.clone() }));
    Some(Index { parts: parts.collect::<Option<_>>()?, ..index.clone() })
}

fn foreign_key(spec: &TableSpec, source: &Definition, survey: &Survey, key: &ForeignKey) -> Option<ForeignKey> {
    let parent = [spec].into_iter().chain(&survey.specs).find(|other| other.from.as_ref() == Some(&key.parent))?;
    let parent_columns = key.parent_columns.iter().map(|name| target_name(parent, &Definition::default(), name));
    Some(ForeignKey {
        columns: key.columns.iter().map(|name| target_name(spec, source, name)).collect::<Option<_>>()?,
        parent_columns: parent_columns.collect::<Option<_>>()?,
        parent: parent.to.clone(),
        ..key.clone()
    })
}

pub fn draft(spec: &TableSpec, table: &SourceTable, survey: &Survey, facts: &RunFacts) -> Result<Draft> {
    let (source, entry) = (&table.definition, &spec.entry);
    let named = [
        ("columns", entry.columns.iter().collect::<Vec<_>>()),
        ("exclude", entry.exclude.iter().collect()),
        ("rename", entry.rename.keys().collect()),
        ("cast", entry.cast.keys().collect()),
    ];
    for (key, names) in named {
        names.into_iter().try_for_each(|name| source.find(name, key).map(drop))?;
    }
    let mut order: Vec<_> =
        (0..source.columns.len()).filter(|index| source.columns[*index].name != FILE_PATH_COLUMN).collect();
    order.sort_by_key(|index| position_of(&source.columns[*index].name, entry.columns.iter().map(String::as_str)));
    let kept = order
        .into_iter()
        .filter_map(|index| Some(copied(spec, source, index, target_name(spec, source, &source.columns[index].name)?)));
    let extra = spec.settings.add_columns.iter().map(|(name, column)| added(spec, source, facts, name, column));
    let (columns, feeds): (Vec<Column>, Vec<Feed>) = kept.chain(extra).collect::<Result<_>>()?;
    if columns.is_empty() {
        return Err(Error::invalid("no column is left to copy"));
    }
    let mut names = std::collections::BTreeSet::new();
    if let Some(twice) = columns.iter().find(|column| !names.insert(&column.name)) {
        return Err(Error::invalid(format!(
            "two columns would be called `{}`. Give one of them another name",
            twice.name
        )));
    }
    let mut draft =
        Draft { run: facts.run.clone(), job: facts.job_key.clone(), spec: spec.clone(), feeds, ..Draft::default() };
    draft.must_stage = table.access.positional;
    if draft.must_stage && spec.mode().is_direct() {
        draft.warnings.push("it is read by position, so its rows are staged and appear together".into());
    }
    draft.must_stage |= spec.is_single_file() && survey.abilities.files;
    let mut foreign_keys = Vec::new();
    for key in source.foreign_keys.iter().filter(|_| !survey.abilities.files) {
        match foreign_key(spec, source, survey, key) {
            Some(key) => foreign_keys.push(key),
            None => draft.losses.push(format!(
                "the foreign key `{}` is not carried over: the job leaves out `{}` or a column of the key",
                key.name, key.parent.name
            )),
        }
    }
    let keys = source.primary_key.iter().chain(&source.indexes).filter(|_| !survey.abilities.files);
    for lost in keys.filter(|key| index(spec, source, key).is_none()) {
        let name = &lost.name;
        draft.losses.push(format!("the key or index `{name}` is not carried over: the job leaves out a column of it"));
    }
    draft.definition = Definition {
        native: source.native.clone().filter(|_| columns == source.columns),
        primary_key: source.primary_key.as_ref().and_then(|key| index(spec, source, key)),
        indexes: source.indexes.iter().filter_map(|other| index(spec, source, other)).collect(),
        columns,
        foreign_keys,
        ..source.clone()
    };
    Ok(draft)
}
