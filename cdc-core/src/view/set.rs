//! A pipeline's views.

use std::sync::Arc;

use tokio::sync::{Mutex, watch};

use super::{
    View,
    context::ViewContext,
    opened::{OpenedView, OpenedViews},
};
use crate::{
    check::AdminContext,
    error::{Error, Result},
    model::{TableName, TableSchema},
    source::{Source, TableReader},
};

#[derive(Default)]
pub(crate) struct Views {
    pub(crate) each: Mutex<Vec<Box<dyn View>>>,
    /// Those of each view, as it spells them.
    pub(super) inputs: Vec<Vec<(String, String)>>,
    opened: watch::Sender<Arc<OpenedViews>>,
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
        let (mut inputs, mut opened) = (Vec::new(), OpenedViews::default());
        for view in &mut each {
            let found = view.inputs(source.dialect().ok_or_else(no_sql)?);
            inputs.push(found.map_err(|error| error.context(label(&**view)))?);
            let (namespace, name) = view.name();
            let schema = TableSchema::new(namespace, name, Vec::new(), Vec::new())?;
            if opened.named(&schema).is_some() {
                return Err(Error::fatal(format!("two views are named {}", schema.full_name())));
            }
            opened.views.push(OpenedView::new(schema, String::new(), Vec::new()));
        }
        Ok(Arc::new(Self { each: each.into(), inputs, opened: watch::Sender::new(opened.into()) }))
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.inputs.is_empty()
    }

    pub(crate) fn current(&self) -> Arc<OpenedViews> {
        self.opened.borrow().clone()
    }

    pub(crate) async fn opened(&self) {
        let is_open = |all: &Arc<OpenedViews>| all.views.iter().all(|view| !view.inputs.is_empty());
        // The sender is here, so this cannot fail.
        let _ = self.opened.subscribe().wait_for(is_open).await;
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
        let mut opened = OpenedViews { views: Vec::new(), hidden: inventory.hidden.clone() };
        let session = reader.sql_session(false).ok_or_else(no_sql)?;
        let mut cx = ViewContext { inventory, inputs: Vec::new(), session };
        for (view, inputs) in each.iter_mut().zip(&self.inputs) {
            let opened_view = open(&mut **view, inputs, &mut cx).await;
            opened.views.push(opened_view.map_err(|error| error.context(label(&**view)))?);
        }
        cx.session.close().await;
        self.opened.send_replace(opened.into());
        Ok(())
    }
}

async fn open(
    view: &mut dyn View,
    inputs: &[(String, String)],
    cx: &mut ViewContext,
) -> Result<OpenedView> {
    let (namespace, name) = view.name();
    let own = TableName::new(namespace, name);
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
        true => Ok(OpenedView::new(schema, recipe, std::mem::take(&mut cx.inputs))),
        false => {
            Err(Error::fatal("its schema must have its name, and it and its first input a key"))
        }
    }
}
