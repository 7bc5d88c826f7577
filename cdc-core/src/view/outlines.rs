//! A pipeline's views, and what they turned out to be when they were last opened.

use std::{
    collections::HashSet,
    sync::{Arc, atomic::AtomicBool},
};

use tokio::sync::{Mutex, watch};

use super::{Answer, SqlSession, View, reader::WithViews};
use crate::{
    AdminContext, Error, Inventory, Result, Source, TableReader, TableSchema, snapshot::Name,
};

const LARGEST_ANSWER: usize = 16 << 20;

#[derive(Default)]
pub(crate) struct Views {
    pub(crate) each: Mutex<Vec<Box<dyn View>>>,
    /// Those of each view, as it spells them.
    inputs: Vec<Vec<(String, String)>>,
    outlines: watch::Sender<Arc<Outlines>>,
}

#[derive(Default)]
pub(crate) struct Outlines {
    pub(crate) views: Vec<Outline>,
    /// The inputs that are not delivered.
    pub(crate) hidden: HashSet<Name>,
}

pub(crate) struct Outline {
    pub(crate) schema: Arc<TableSchema>,
    pub(crate) recipe: String,
    pub(crate) inputs: Vec<Arc<TableSchema>>,
    /// All that was written to the inputs before this run has been seen to show.
    pub(super) is_settled: AtomicBool,
}

/// The server as it is now, for [`View::open`].
pub struct ViewContext {
    inventory: Inventory,
    inputs: Vec<Arc<TableSchema>>,
    session: Box<dyn SqlSession>,
}

impl ViewContext {
    /// The view's [inputs](View::inputs), in their order.
    pub fn inputs(&self) -> &[Arc<TableSchema>] {
        &self.inputs
    }

    /// Fails, and names the setting, unless the table's updates and deletes come with the whole old
    /// row. They always come with its key.
    pub fn old_values(&self, table: &TableSchema) -> Result<()> {
        self.inventory.without_old_values.get(&Name::of(table)).cloned().map_or(Ok(()), Err)
    }

    /// Runs a SELECT, whose answer is at most 16 MiB.
    pub async fn query(&mut self, sql: &str) -> Result<Answer> {
        let answer = self.session.query(sql, LARGEST_ANSWER).await?;
        answer.ok_or_else(|| Error::fatal("the answer is over 16 MiB"))
    }

    /// A server that ignores the case of names has let the filter match one in any case.
    fn find(&self, (namespace, name): &(String, String)) -> Result<Arc<TableSchema>> {
        let (wanted, Inventory { tables, flaws, .. }) =
            (format!("{namespace}.{name}"), &self.inventory);
        let exact = tables.iter().find(|it| it.namespace() == namespace && it.name() == name);
        let table = exact
            .or_else(|| {
                tables.iter().find(|it| it.full_name().to_lowercase() == wanted.to_lowercase())
            })
            .ok_or_else(|| {
                Error::fatal(format!("there is no table {wanted} that can be captured")).with_hint(
                    "check its spelling and the account's privileges. A table with no database or \
                     schema is in the view's own, and the server's own views are not tables",
                )
            })?;
        flaws.get(&Name::of(table)).cloned().map_or(Ok(table.clone()), Err)
    }
}

fn no_sql() -> Error {
    Error::fatal("a view needs a database to ask, and this source has none")
        .with_hint("put the view in the pipeline that reads the database")
}

fn label(view: &dyn View) -> String {
    let (namespace, name) = view.name();
    format!("view {namespace}.{name}")
}

impl Views {
    pub(crate) fn new(mut each: Vec<Box<dyn View>>, source: &dyn Source) -> Result<Arc<Self>> {
        let (mut inputs, mut outlines) = (Vec::new(), Outlines::default());
        for view in &mut each {
            let found = view.inputs(source.dialect().ok_or_else(no_sql)?);
            inputs.push(found.map_err(|error| error.context(label(&**view)))?);
            let (namespace, name) = view.name();
            let schema = TableSchema::new(namespace, name, Vec::new(), Vec::new())?;
            if outlines.named(&schema).is_some() {
                return Err(Error::fatal(format!("two views are named {}", schema.full_name())));
            }
            outlines.views.push(Outline::new(schema, String::new(), Vec::new()));
        }
        Ok(Arc::new(Self {
            each: each.into(),
            inputs,
            outlines: watch::Sender::new(outlines.into()),
        }))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.inputs.is_empty()
    }

    pub(crate) fn outlines(&self) -> Arc<Outlines> {
        self.outlines.borrow().clone()
    }

    pub(crate) async fn opened(&self) {
        let is_open = |all: &Arc<Outlines>| all.views.iter().all(|view| !view.inputs.is_empty());
        // The sender is here, so this cannot fail.
        let _ = self.outlines.subscribe().wait_for(is_open).await;
    }

    /// Has the source capture the inputs. The reader shows the tables as the sinks get them.
    pub(crate) fn attach(
        self: &Arc<Self>,
        source: &mut dyn Source,
    ) -> Option<Arc<dyn TableReader>> {
        if self.is_empty() {
            return source.tables();
        }
        source.capture_also(&self.inputs.concat());
        Some(Arc::new(WithViews::new(source.tables()?, self.clone())))
    }

    pub(crate) async fn open(
        &self,
        each: &mut [Box<dyn View>],
        reader: Arc<dyn TableReader>,
        admin: &AdminContext,
    ) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let inventory = reader.inventory(admin).await?;
        let mut outlines = Outlines { views: Vec::new(), hidden: inventory.hidden.clone() };
        let session = reader.sql_session(false).ok_or_else(no_sql)?;
        let mut cx = ViewContext { inventory, inputs: Vec::new(), session };
        for (view, inputs) in each.iter_mut().zip(&self.inputs) {
            let outline = open(&mut **view, inputs, &mut cx).await;
            outlines.views.push(outline.map_err(|error| error.context(label(&**view)))?);
        }
        cx.session.close().await;
        self.outlines.send_replace(outlines.into());
        Ok(())
    }
}

async fn open(
    view: &mut dyn View,
    inputs: &[(String, String)],
    cx: &mut ViewContext,
) -> Result<Outline> {
    let (namespace, name) = view.name();
    let own = Name::new(namespace, name);
    if cx.inventory.tables.iter().any(|table| own.is(table)) {
        return Err(
            Error::fatal("a captured table has that name").with_hint("give the view another")
        );
    }
    cx.inputs = inputs.iter().map(|input| cx.find(input)).collect::<Result<_>>()?;
    let (schema, recipe) = view.open(cx).await?;
    let has_keys =
        cx.inputs.first().is_some_and(|it| !it.key().is_empty()) && !schema.key().is_empty();
    match has_keys && own.is(&schema) {
        true => Ok(Outline::new(schema, recipe, std::mem::take(&mut cx.inputs))),
        false => {
            Err(Error::fatal("its schema must have its name, and it and its first input a key"))
        }
    }
}

impl Outline {
    fn new(schema: Arc<TableSchema>, recipe: String, inputs: Vec<Arc<TableSchema>>) -> Self {
        Self { schema, recipe, inputs, is_settled: AtomicBool::new(false) }
    }

    pub(crate) fn has_input(&self, table: &TableSchema) -> bool {
        self.inputs.iter().any(|input| input.has_name_of(table))
    }

    pub(crate) fn starts_with(&self, table: &TableSchema) -> bool {
        self.inputs.first().is_some_and(|input| input.has_name_of(table))
    }

    pub(crate) fn is(&self, table: &TableSchema) -> bool {
        self.schema.has_name_of(table)
    }
}

impl Outlines {
    pub(crate) fn named(&self, table: &TableSchema) -> Option<&Outline> {
        self.views.iter().find(|view| view.is(table))
    }

    pub(crate) fn hides(&self, table: &TableSchema) -> bool {
        self.hidden.iter().any(|name| name.is(table))
    }

    /// Makes the captured tables into those that are delivered.
    pub(crate) fn present(&self, inventory: &mut Inventory) {
        inventory.tables.retain(|table| !inventory.hidden.contains(&Name::of(table)));
        for view in &self.views {
            let lack = Error::fatal("a view has none").with_hint("choose its rows in its WHERE");
            inventory.add(view.schema.clone(), Err(lack));
        }
    }
}
