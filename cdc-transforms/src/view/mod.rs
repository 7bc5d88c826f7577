//! A SELECT with joins, kept as a table.
//!
//! A change of the first table names its row. For a change of a later one, the server is asked which
//! rows of the tables before it meet its ON, with the old values put in and with the new.
//!
//! The server answers as it is by then, so a link on the way may have gone. That loses nothing. Of
//! the tables whose changes affect a row after its last read, take the earliest in the FROM. What
//! the tables before it give for that row never changes again, so its lookup finds the row.

mod catalog;
mod fold;
mod fragment;
mod impact;
mod layout;
mod maintainer;
mod parse;
mod query;
mod values;

use std::{fmt, sync::Arc};

use cdc_core::{
    Change, Error, ErrorKind, Event, Result, TableSchema, View, async_trait,
    source::Dialect,
    view::{ViewContext, ViewOutput},
};

use self::{
    impact::ImpactAnalyzer, layout::Layout, maintainer::Maintainer, parse::ParsedSelect,
    query::Query,
};

/// One SELECT with inner and left joins, delivered as a table with one row for each key.
///
/// ```
/// # fn main() -> cdc_core::Result<()> {
/// let users = cdc_transforms::JoinView::new(
///     "shop.user_roles",
///     ["id"],
///     "SELECT u.id, u.name, r.name AS roles
///      FROM users u
///      LEFT JOIN user_role ur ON ur.user_id = u.id
///      LEFT JOIN roles r ON r.id = ur.role_id",
/// )?;
/// let pipeline = cdc_core::Pipeline::builder("search").view(users);
/// # Ok(()) }
/// ```
///
/// A column from a table that can have several rows for a key, as `roles` above, is an array. Its
/// order is that of those rows' keys. A query that cannot be kept up to date keeps the pipeline from
/// starting, and the error says why.
#[must_use]
pub struct JoinView {
    namespace: String,
    name: String,
    key: Vec<String>,
    sql: String,
    nests: Vec<(String, Vec<String>)>,
    parsed: Option<ParsedSelect>,
    definition: Option<(Arc<TableSchema>, String)>,
    maintainer: Option<Maintainer>,
}

fn texts(items: impl IntoIterator<Item = impl AsRef<str>>) -> Vec<String> {
    items.into_iter().map(|it| it.as_ref().into()).collect()
}

impl JoinView {
    /// `name` is like a table's, as in `shop.user_roles`, and tables that `sql` does not qualify are
    /// in its namespace. `key` has the names under which `sql` selects the first table's key.
    pub fn new(
        name: &str,
        key: impl IntoIterator<Item = impl AsRef<str>>,
        sql: impl Into<String>,
    ) -> Result<Self> {
        let parts = name
            .trim()
            .split_once('.')
            .filter(|(left, right)| !left.is_empty() && !right.is_empty());
        let (namespace, name) = parts.ok_or_else(|| {
            Error::fatal("a view's name is of the form database.view or schema.view")
                .with_hint("write it as a table's, as in shop.user_roles")
        })?;
        Ok(Self {
            namespace: namespace.into(),
            name: name.into(),
            key: texts(key),
            sql: sql.into(),
            nests: Vec::new(),
            parsed: None,
            definition: None,
            maintainer: None,
        })
    }

    /// Replaces these selected columns by one JSON column, with an array of objects in place of an
    /// array for each. If none of them would be an array, it has one object.
    pub fn nest(
        mut self,
        name: impl Into<String>,
        columns: impl IntoIterator<Item = impl AsRef<str>>,
    ) -> Self {
        self.nests.push((name.into(), texts(columns)));
        self
    }
}

fn not_opened() -> Error {
    Error::fatal("the view was used before it was opened")
}

#[async_trait]
impl View for JoinView {
    fn name(&self) -> (&str, &str) {
        (&self.namespace, &self.name)
    }

    fn inputs(&mut self, dialect: Dialect) -> Result<Vec<(String, String)>> {
        let tables = self.parsed.insert(ParsedSelect::new(&self.sql, dialect)?).tables.iter();
        let namespace = |given: &Option<String>| given.as_ref().unwrap_or(&self.namespace).clone();
        Ok(tables.map(|table| (namespace(&table.namespace), table.name.clone())).collect())
    }

    async fn open(&mut self, cx: &mut ViewContext) -> Result<(Arc<TableSchema>, String)> {
        let mut query = Query::new(self.parsed.as_ref().ok_or_else(not_opened)?, cx.inputs())?;
        query.fit_links(cx)?;
        // The whole query goes first, since the server's error for that says the most.
        cx.query(&query.rows("FALSE")).await.map_err(|error| match error.kind() {
            ErrorKind::Fatal => error.with_hint(
                "try the query on the server, as the pipeline's account, and qualify any function of your own",
            ),
            _ => error,
        })?;
        query.find_collations(cx).await?;
        query.find_branches(&catalog::unique_keys(query.dialect, cx).await?);
        let impact = ImpactAnalyzer::new(&query, catalog::cascades(query.dialect, cx).await?);
        let layout =
            Layout::new(self, &query, cx.query(&query.rows("FALSE")).await?.schema().columns())?;
        let definition = (
            layout.schema.clone(),
            format!("{} {} {:?}", query.fingerprint(), impact.fingerprint(), self.nests),
        );

        let mut maintainer = Maintainer::new(query, layout, impact);
        if self.definition.replace(definition.clone()).as_ref() == Some(&definition) {
            maintainer.type_mismatches =
                self.maintainer.as_ref().map_or(0, |earlier| earlier.type_mismatches);
        }
        self.maintainer = Some(maintainer);
        Ok(definition)
    }

    fn is_outdated_by(&mut self, event: Event<'_>) -> bool {
        self.maintainer
            .as_mut()
            .is_some_and(|maintainer| maintainer.impact.is_outdated_by(event, &maintainer.query))
    }

    async fn apply(&mut self, changes: &[Change<'_>], out: &mut ViewOutput<'_>) -> Result<()> {
        self.maintainer.as_mut().ok_or_else(not_opened)?.apply(changes, out).await
    }
}

impl fmt::Debug for JoinView {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("JoinView")
            .field("namespace", &self.namespace)
            .field("name", &self.name)
            .field("key", &self.key)
            .finish_non_exhaustive()
    }
}
