//! A sink's place in a pipeline.

use std::{collections::HashSet, fmt};

use crate::{
    checkpoint::{SinkRecord, digest},
    error::{Error, Result},
    model::TableFilter,
    sink::{Sink, SinkRoster},
    transform::{RouteChain, Transform},
};

/// A sink with a name, a table filter or transforms of its own.
///
/// ```no_run
/// use cdc_core::{PipelineBuilder, Route, Sink, Transform};
///
/// fn add_search(pipeline: PipelineBuilder, search: impl Sink, mask: impl Transform) -> PipelineBuilder {
///     pipeline.route(Route::new(search).name("search").tables(["shop.users"]).transform(mask))
/// }
/// ```
#[must_use]
pub struct Route {
    pub(crate) name: Option<String>,
    pub(crate) sink: Box<dyn Sink>,
    tables: Option<Vec<String>>,
    exclude_tables: Vec<String>,
    pub(crate) transforms: Vec<Box<dyn Transform>>,
    pub(crate) is_exactly_once: bool,
}

impl Route {
    /// A route that gives the sink all that the pipeline's transforms leave.
    pub fn new(sink: impl Sink) -> Self {
        Self {
            name: None,
            sink: Box::new(sink),
            tables: None,
            exclude_tables: Vec::new(),
            transforms: Vec::new(),
            is_exactly_once: false,
        }
    }

    /// Names the sink, for messages, metrics and the checkpoint. A sink that the checkpoint knows
    /// neither by its name nor by its [destination](Sink::destination) is new, and gets a snapshot.
    ///
    /// The default is its [kind](Sink::kind), as in `jsonl` and then `jsonl-2`. Sinks of no kind
    /// are `1`, `2` and so on, so name them before you change their order.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: Some(name.into()), ..self }
    }

    /// Gives it only the tables that match these [patterns](crate::TablePattern), by the names that
    /// the pipeline's transforms leave. A table that enters the filter is read for this sink.
    pub fn tables(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { tables: Some(patterns.into_iter().map(Into::into).collect()), ..self }
    }

    /// Leaves out the tables that match these patterns.
    pub fn exclude_tables(self, patterns: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { exclude_tables: patterns.into_iter().map(Into::into).collect(), ..self }
    }

    /// Adds a transform for this sink alone, after its filter and those already added.
    pub fn transform(mut self, transform: impl Transform) -> Self {
        self.transforms.push(Box::new(transform));
        self
    }

    /// Makes it the pipeline's [exactly-once sink](crate::PipelineBuilder::exactly_once_sink).
    pub fn exactly_once(self) -> Self {
        Self { is_exactly_once: true, ..self }
    }

    pub(crate) fn has_filter(&self) -> bool {
        self.tables.is_some() || !self.exclude_tables.is_empty()
    }

    /// Takes its filter and its transforms.
    pub(super) fn take_chain(&mut self, name: &str) -> Result<RouteChain> {
        let filter = match (&self.tables, &self.exclude_tables[..]) {
            (None, []) => Ok(None),
            (Some(tables), _) if tables.is_empty() => {
                Err(Error::fatal("its list of tables is empty"))
            }
            (Some(tables), excluded) => TableFilter::new(tables, excluded).map(Some),
            (None, excluded) => TableFilter::new(&["*".into()], excluded).map(Some),
        };
        let filter = filter.map_err(|error| error.context(format_args!("sink {name}")))?;
        Ok(RouteChain::new(name, filter, std::mem::take(&mut self.transforms)))
    }
}

/// Gives each route its default name, unless it has one.
pub(super) fn name_routes(routes: &mut [Route]) -> Result<()> {
    let mut taken = HashSet::new();
    for name in routes.iter().filter_map(|route| route.name.clone()) {
        if name.is_empty() {
            return Err(Error::fatal("a sink's name is empty"));
        }
        if let Some(name) = taken.replace(name) {
            return Err(Error::fatal(format!("two sinks are named {name}")));
        }
    }
    for route in routes.iter_mut().filter(|route| route.name.is_none()) {
        let mut candidates = (1u32..).map(|number| match (route.sink.kind(), number) {
            (Some(kind), 1) => kind.into(),
            (Some(kind), _) => format!("{kind}-{number}"),
            (None, _) => number.to_string(),
        });
        route.name = candidates.find(|name| taken.insert(name.clone()));
    }
    Ok(())
}

/// Call it once they have names. A stream counts as one sink of no kind.
pub(super) fn roster_of(routes: &[Route]) -> SinkRoster {
    let record = |route: &Route| SinkRecord {
        name: route.name.clone().unwrap_or_default(),
        destination: route
            .sink
            .destination()
            .map(|it| digest(&format!("{:?} {it}", route.sink.kind()))),
        ..SinkRecord::default()
    };
    let stream = SinkRecord { name: "1".into(), ..SinkRecord::default() };
    SinkRoster::new(routes.iter().map(record).chain(routes.is_empty().then_some(stream)).collect())
}

impl fmt::Debug for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Route")
            .field("name", &self.name)
            .field("tables", &self.tables)
            .field("exclude_tables", &self.exclude_tables)
            .finish_non_exhaustive()
    }
}
