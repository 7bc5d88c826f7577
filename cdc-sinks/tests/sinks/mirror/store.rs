//! A destination in memory. It keeps each value as text, and has no place for the day 0.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex},
};

use cdc_core::{
    Checkpoint, Error, MirrorTable, OffsetStore, Opened, Result, Row, Scan, SinkContext, Value,
    async_trait, model::RemovedRows,
};
use cdc_sinks::mirror::{
    Alteration, Cell, Delete, Destination, ExistingColumn, Found, FoundRow, Location, MirrorColumn,
    Prepared, Profile, Record, Scalar, StoredRows, Upsert, Writer,
};

use super::checkpoints::Checkpoints;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Flaw {
    KeepsOldKeys,
    WritesNullForAbsent,
    DeletesAllEqualRows,
    RoundsDecimals,
    ForgetsDefaults,
    RenamesNoValues,
    DropsNoValues,
    SwapsNothing,
    KeepsItsFirstKey,
    SweepsNothing,
    FindsNoRows,
    RemovesItsLimit,
    AdmitsAnyone,
}

const NULL: &str = "Null";

type Fields = BTreeMap<String, String>;

#[derive(Clone)]
struct Stored {
    id: Vec<u8>,
    version: u64,
    fields: Fields,
}

#[derive(Clone)]
struct Table {
    record: String,
    columns: Vec<String>,
    rows: Vec<Stored>,
}

#[derive(Default)]
struct State {
    tables: HashMap<Location, Table>,
    /// What others see of a store with transactions.
    committed: HashMap<Location, Table>,
    random: Option<fastrand::Rng>,
    faults: u32,
    /// The count at which it stops failing.
    most_faults: u32,
}

#[derive(Clone)]
pub(super) struct Store {
    state: Arc<Mutex<State>>,
    holds_documents: bool,
    flaw: Option<Flaw>,
    /// Only a running pipeline's calls fail, since a verification does not retry.
    is_open: bool,
    /// With these, it has transactions.
    checkpoints: Option<Checkpoints>,
}

impl Store {
    pub(super) fn new(holds_documents: bool, flaw: Option<Flaw>) -> Self {
        Self { state: Arc::default(), holds_documents, flaw, is_open: false, checkpoints: None }
    }

    pub(super) fn exactly_once(self) -> Self {
        Self { checkpoints: Some(Checkpoints::default()), ..self }
    }

    pub(super) fn failing(self, seed: u64) -> Self {
        self.state.lock().unwrap().random = Some(fastrand::Rng::with_seed(seed));
        self
    }

    /// For a new process, which gets few enough faults that its backoff stays short.
    pub(super) fn anew(&self) -> Self {
        let state = &mut *self.state.lock().unwrap();
        state.most_faults = state.faults + 5;
        self.clone()
    }

    pub(super) fn faults(&self) -> u32 {
        self.state.lock().unwrap().faults
    }

    /// The tables that no rebuild should have left.
    pub(super) fn leftovers(&self) -> Vec<String> {
        let state = self.state.lock().unwrap();
        state.tables.keys().map(|it| it.name.clone()).filter(|it| it.contains("rebuild")).collect()
    }

    fn has(&self, flaw: Flaw) -> bool {
        self.flaw == Some(flaw)
    }

    fn call<T>(&self, work: impl FnOnce(&mut HashMap<Location, Table>) -> T) -> Result<T> {
        let State { tables, committed, random, faults, most_faults } =
            &mut *self.state.lock().unwrap();
        let tables = if self.is_open || self.checkpoints.is_none() { tables } else { committed };
        let fault = random
            .as_mut()
            .filter(|_| self.is_open && faults < most_faults)
            .map(|random| random.u8(..80));
        let outcome = (fault != Some(0)).then(|| work(tables)).filter(|_| fault != Some(1));
        *faults += u32::from(outcome.is_none());
        outcome.ok_or_else(|| Error::transient("the store fails, as the test has it"))
    }

    fn edit<T>(&self, location: &Location, work: impl FnOnce(&mut Table) -> T) -> Result<T> {
        self.call(|tables| work(tables.get_mut(location).expect("the engine has found it")))
    }

    fn spell(&self, value: Value<'_>) -> String {
        match value {
            Value::Absent => NULL.into(),
            Value::Decimal(digits) if self.has(Flaw::RoundsDecimals) => {
                format!("{:?}", digits.parse::<f64>())
            }
            value => format!("{value:?}"),
        }
    }
}

#[async_trait]
impl Destination for Store {
    type Writer = Buffer;

    fn profile(&self) -> Profile {
        let mut profile = Profile::new("model");
        (profile.holds_documents, profile.buffer_bytes) = (self.holds_documents, 7);
        profile
    }

    async fn open(&mut self, _: &SinkContext) -> Result<Opened> {
        self.is_open = true;
        if self.checkpoints.is_some() {
            let state = &mut *self.state.lock().unwrap();
            state.tables.clone_from(&state.committed);
        }
        Ok(Opened::default())
    }

    fn offset_store(&self) -> Option<Arc<dyn OffsetStore>> {
        Some(Arc::new(self.checkpoints.clone()?))
    }

    async fn commit(&self, at: &Checkpoint) -> Result<()> {
        let tables = self.call(|tables| tables.clone())?;
        self.state.lock().unwrap().committed = tables;
        self.checkpoints.as_ref().unwrap().commit(at);
        // Its answer can be lost.
        self.call(|_| ())
    }

    async fn remove(&self, mirror: &Prepared, rows: &RemovedRows, version: u64) -> Result<bool> {
        let is_gone = |row: &Stored| {
            let text = row.fields.get(&rows.column).map_or(NULL, |it| it);
            let number = text
                .strip_prefix("Int(")
                .map(|it| it.trim_end_matches(')').parse::<i64>().unwrap());
            let is_limit = self.has(Flaw::RemovesItsLimit) && rows.ranges[0].1 == number;
            row.version < version
                && (is_limit || rows.contains(number.map_or(Value::Null, Value::Int)).unwrap())
        };
        self.edit(&mirror.location, |table| table.rows.retain(|row| !is_gone(row))).map(|()| true)
    }

    async fn find(&self, location: &Location) -> Result<Option<Found>> {
        self.call(|tables| {
            let table = tables.get(location)?;
            let columns = table.columns.iter().map(|it| ExistingColumn {
                name: it.clone(),
                type_name: String::new(),
                is_fixed: false,
            });
            Some(Found::new(
                Record::from_json(&table.record).unwrap(),
                columns.collect(),
                !table.rows.is_empty(),
            ))
        })
    }

    async fn create(&self, mirror: &Prepared, _: Option<&Location>) -> Result<()> {
        let columns = mirror.record.columns().iter().map(|it| it.name.clone()).collect();
        let table = Table { record: mirror.record.to_json(), columns, rows: Vec::new() };
        self.call(|tables| assert!(tables.insert(mirror.location.clone(), table).is_none()))
    }

    fn make_room(&self, _: &mut MirrorColumn) -> Result<String> {
        Ok("text".into())
    }

    async fn alter(&self, mirror: &Prepared, alterations: &[Alteration]) -> Result<()> {
        assert!(self.holds_documents || alterations.len() <= 1);
        self.edit(&mirror.location, |Table { record, columns, rows }| {
            *record = mirror.record.to_json();
            for alteration in alterations {
                let fields = rows.iter_mut().map(|row| &mut row.fields);
                match alteration {
                    Alteration::Add { column, .. } => {
                        assert!(self.holds_documents || !columns.contains(&column.name));
                        columns.push(column.name.clone());
                        let source =
                            &mirror.table.columns()[column.source_in(&mirror.table).unwrap()];
                        let default =
                            source.default_value().filter(|_| !self.has(Flaw::ForgetsDefaults));
                        for (fields, default) in fields.filter_map(|it| Some((it, default?))) {
                            fields.insert(column.name.clone(), self.spell(default));
                        }
                    }
                    Alteration::Drop(name) => {
                        columns.retain(|it| it != name);
                        fields
                            .filter(|_| !self.has(Flaw::DropsNoValues))
                            .for_each(|it| drop(it.remove(name)));
                    }
                    Alteration::Rename(old, new) => {
                        columns
                            .iter_mut()
                            .filter(|it| *it == old)
                            .for_each(|it| it.clone_from(new));
                        for fields in fields.filter(|_| !self.has(Flaw::RenamesNoValues)) {
                            let value = fields.remove(old);
                            fields.extend(value.map(|value| (new.clone(), value)));
                        }
                    }
                    Alteration::Retype(..) => unreachable!("it converts nothing"),
                }
            }
        })
    }

    async fn rename(&self, from: &Location, to: &Location) -> Result<()> {
        assert!(!self.holds_documents);
        self.call(|tables| {
            let table = tables.remove(from).unwrap();
            assert!(tables.insert(to.clone(), table).is_none());
        })
    }

    async fn swap(&self, live: &Location, shadow: &Location) -> Result<()> {
        self.call(|tables| {
            let [Some(live), Some(shadow)] = tables.get_disjoint_mut([live, shadow]) else {
                panic!("{live}")
            };
            std::mem::swap(live, shadow);
            if self.has(Flaw::SwapsNothing) {
                live.rows.clone_from(&shadow.rows);
            }
        })
    }

    async fn drop(&self, location: &Location) -> Result<()> {
        self.call(|tables| assert!(tables.remove(location).is_some()))
    }

    async fn sweep(&self, mirror: &Prepared, version: u64) -> Result<()> {
        let stays = |row: &Stored| row.version >= version || self.has(Flaw::SweepsNothing);
        self.edit(&mirror.location, |table| table.rows.retain(stays))
    }

    async fn writer(&self, mirror: &Prepared) -> Result<Buffer> {
        Ok(Buffer { store: self.clone(), mirror: mirror.clone(), writes: Vec::new() })
    }

    async fn verifier(&self, mirror: &Prepared) -> Result<Box<dyn MirrorTable>> {
        Ok(Box::new(self.writer(mirror).await?))
    }
}

#[derive(Clone)]
pub(super) struct Buffer {
    store: Store,
    mirror: Prepared,
    /// Each with whether it is a deletion.
    writes: Vec<(Stored, bool)>,
}

impl Buffer {
    fn name(&self, column: usize) -> String {
        self.mirror.table.columns()[column].name().into()
    }

    fn id(&self, key: Row<'_>) -> Vec<u8> {
        key.values().flat_map(|value| self.store.spell(value).into_bytes()).collect()
    }

    fn field<'a>(&self, row: &'a Stored, column: usize) -> &'a [u8] {
        row.fields.get(&self.name(column)).map_or(NULL, |it| it).as_bytes()
    }

    fn is_same(&self, one: &Stored, other: &Stored) -> bool {
        let table = &self.mirror.table;
        match table.key() {
            [] => (0..table.columns().len()).all(|it| self.field(one, it) == self.field(other, it)),
            _ if self.store.has(Flaw::KeepsItsFirstKey) && table.key() != [0] => {
                self.field(one, 0) == self.field(other, 0)
            }
            _ => one.id == other.id,
        }
    }
}

#[async_trait]
impl Writer for Buffer {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend(self.id(key));
        Ok(())
    }

    fn fits(&self, column: usize, value: Value<'_>) -> bool {
        let mut sides = self.mirror.record.columns().iter().filter(|it| it.is_side);
        !matches!(value, Value::Date(date) if date.day() == 0)
            || sides.any(|it| it.source_in(&self.mirror.table) == Some(column))
    }

    fn upsert(&mut self, row: &Upsert<'_>) -> Result<bool> {
        if !row.given().all(|(column, value)| self.fits(column, value)) {
            return Ok(false);
        }
        let field = |(column, cell): (usize, &Cell<'_>)| match *cell {
            Cell::Value(value) => (self.name(column), self.store.spell(value)),
            Cell::Stored(text) => (self.name(column), String::from_utf8_lossy(text).into()),
        };
        let fields = row.cells.iter().enumerate().map(field).collect();
        self.writes
            .push((Stored { id: self.id(row.key), version: row.meta.version(), fields }, false));
        Ok(true)
    }

    fn patch(&mut self, _: Row<'_>, row: &Upsert<'_>) -> Result<bool> {
        Ok(self.store.has(Flaw::WritesNullForAbsent) && self.upsert(row)?)
    }

    fn delete(&mut self, row: &Delete<'_>) -> Result<()> {
        let values = row.before.iter().flat_map(|row| row.iter());
        let fields =
            values.map(|(column, value)| (column.name().into(), self.store.spell(value))).collect();
        let gone = Stored { id: self.id(row.key), version: row.meta.version(), fields };
        self.writes.extend((!self.store.has(Flaw::KeepsOldKeys)).then_some((gone, true)));
        Ok(())
    }

    async fn look_up(
        &self,
        ids: &[&[u8]],
        columns: &[usize],
        most_bytes: usize,
    ) -> Result<Option<StoredRows>> {
        self.store.edit(&self.mirror.location, |table| {
            let rows = table.rows.iter().filter(|row| ids.contains(&&row.id[..]));
            let cells = |row| columns.iter().map(|it| self.field(row, *it).into()).collect();
            let found: StoredRows = rows.map(|row| (row.id.clone(), cells(row))).collect();
            // As if its rows were large.
            Some(found).filter(|found| found.len() <= most_bytes / (8 << 20))
        })
    }

    fn can_find(&self, _: usize, _: bool) -> bool {
        true
    }

    async fn find_rows(
        &self,
        by: &[usize],
        values: &[Vec<Scalar>],
        columns: &[usize],
        most_rows: usize,
    ) -> Result<Option<Vec<FoundRow>>> {
        let pick = |row: &Stored, columns: &[usize]| -> Vec<_> {
            let number = |it: &usize| {
                String::from_utf8_lossy(self.field(row, *it))
                    .replace(['I', 'n', 't', '(', ')'], "")
                    .parse()
            };
            columns.iter().map(|it| number(it).map_or(Scalar::Null, Scalar::Int)).collect()
        };
        self.store.edit(&self.mirror.location, |table| {
            let rows = table.rows.iter().filter(|row| {
                values.contains(&pick(row, by)) && !self.store.has(Flaw::FindsNoRows)
            });
            let rows: Vec<_> = rows
                .map(|row| FoundRow { values: pick(row, columns), version: row.version })
                .collect();
            // As if there were many more.
            Some(rows).filter(|rows| rows.len() <= most_rows / 20_000)
        })
    }

    fn bytes(&self) -> usize {
        self.writes.len()
    }

    async fn send(self) -> Result<()> {
        let has_key = !self.mirror.table.key().is_empty();
        self.store.edit(&self.mirror.location, |Table { rows, .. }| {
            for (write, is_deletion) in &self.writes {
                let old = rows.iter().rposition(|row| self.is_same(row, write));
                match old.filter(|_| has_key || *is_deletion) {
                    Some(_) if self.store.has(Flaw::DeletesAllEqualRows) => {
                        rows.retain(|row| !self.is_same(row, write))
                    }
                    Some(index) => drop(rows.remove(index)),
                    None => {}
                }
                rows.extend((!is_deletion).then(|| write.clone()));
            }
        })
    }
}

#[async_trait]
impl MirrorTable for Buffer {
    fn write_id(&self, key: Row<'_>, out: &mut Vec<u8>) -> Result<()> {
        Writer::write_id(self, key, out)
    }

    fn write_value(&self, _: usize, value: Value<'_>, out: &mut Vec<u8>) -> Result<()> {
        out.extend(self.store.spell(value).bytes());
        Ok(())
    }

    async fn scan(&self, out: &mut Scan) -> Result<()> {
        for row in self.store.edit(&self.mirror.location, |table| table.rows.clone())? {
            let values: Vec<_> = (0..self.mirror.table.columns().len())
                .map(|it| Some(self.field(&row, it)))
                .collect();
            out.push(&row.id, row.version, &format!("{:?}", row.fields), values).await?;
        }
        Ok(())
    }

    async fn remove(&self, _: &[(Vec<u8>, u64)], _: u64) -> Result<()> {
        unreachable!("nothing repairs it")
    }
}
