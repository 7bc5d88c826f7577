//! Fits the joins to the server, so that a lookup by a logged value compares it as the join does.

use cdc_core::{Column, DataType, Error, Result, Value, source::Dialect, view::ViewContext};

use super::{Field, Join, Query};
use crate::view::{parse::Term, values::is_alike};

fn has_literals(column: &Column) -> bool {
    use DataType::*;
    !matches!(column.data_type(), Json | Array(_) | Geometry | Point)
        && column.source_type() != "money"
}

impl Query {
    /// The column that a term says that this one equals.
    pub(super) fn counterpart(&self, term: &Term<Field>, own: Field) -> Option<&Column> {
        term.other_side(own)?.as_column().map(|field| self.column(*field))
    }

    /// A row that has moved or gone is found only by the values that it had.
    pub(in crate::view) fn fit_links(&mut self, cx: &ViewContext) -> Result<()> {
        for (join, Join { table, links, linked, .. }) in self.joins.iter().enumerate() {
            for own in linked.iter().map(|column| Field { join, column: *column }) {
                let column = self.column(own);
                let (name, kind) =
                    (format!("{}.{}", table.full_name(), column.name()), column.source_type());
                // These are a number or a text, according to what they meet.
                let has_two_faces = self.dialect == Dialect::MySql
                    && (matches!(column.data_type(), DataType::Enum(_) | DataType::Set(_))
                        || kind.contains("zerofill"));
                let meets_its_like = |term| {
                    self.counterpart(term, own)
                        .is_some_and(|it| is_alike(it.data_type(), column.data_type()))
                };
                let mut terms = links.iter().filter(|term| term.holes().any(|it| *it == own));
                if !has_literals(column) || (has_two_faces && !terms.all(meets_its_like)) {
                    return Err(Error::fatal(format!(
                        "it cannot look rows up by {name}, which is of the type {kind:.100}"
                    ))
                    .with_hint("join columns of one plain type, or move that condition to WHERE"));
                }
                if !table.key().contains(&own.column) {
                    let need = format_args!("it joins on {name}, which old rows lack");
                    cx.old_values(table).map_err(|error| error.context(need))?;
                }
            }
        }
        if self.dialect == Dialect::Postgres {
            (0..self.joins.len()).for_each(|join| self.add_guards(join, cx));
        }
        Ok(())
    }

    /// In `kind = 'user' AND ref::int = u.id` the cast would fail for the other kinds.
    fn add_guards(&mut self, index: usize, cx: &ViewContext) {
        let Join { table, on, links, linked, .. } = &mut self.joins[index];
        let is_plain = |term: &Term<Field>| {
            term.holes().filter(|it| it.join == index).all(|own| term.other_side(*own).is_some())
        };
        if links.iter().all(is_plain) || cx.old_values(table).is_err() {
            return;
        }
        let is_usable = |it: &Field| it.join == index && has_literals(&table.columns()[it.column]);
        links.splice(..0, on.iter().filter(|term| term.holes().all(is_usable)).cloned());
        linked.extend(
            links.iter().flat_map(Term::holes).filter(|it| it.join == index).map(|it| it.column),
        );
        linked.sort_unstable();
        linked.dedup();
    }

    fn texts(&self) -> impl Iterator<Item = Field> {
        let used = |join| self.used(join).into_iter().map(move |column| Field { join, column });
        let is_text = |field: &Field| {
            matches!(
                self.column(*field).data_type(),
                DataType::Text | DataType::Enum(_) | DataType::Set(_)
            )
        };
        (0..self.joins.len()).flat_map(used).filter(is_text)
    }

    /// Asks for the collation of each text column that it uses, and for the one that it is joined in.
    pub(in crate::view) async fn find_collations(&mut self, cx: &mut ViewContext) -> Result<()> {
        let fields: Vec<_> = self.texts().collect();
        let answer = cx.query(&self.collations_of(&fields)).await?;
        let text =
            |value| if let Value::Text(text) = value { text.to_string() } else { String::new() };
        let mut found = answer.rows().flat_map(|row| row.values()).map(text);
        let mut next = || found.next().unwrap_or_default();
        self.collations = fields.into_iter().map(|field| (field, [next(), next()])).collect();
        Ok(())
    }

    /// Makes a literal into one that is compared as this column's values are.
    pub(in crate::view) fn as_column(&self, field: Field, literal: String) -> String {
        let collation = self.collations.get(&field).map_or("", |[_, joined]| joined);
        match (self.dialect, self.column(field).data_type()) {
            (Dialect::MySql, DataType::Date) => format!("CAST({literal} AS DATE)"),
            (Dialect::MySql, DataType::Time(digits)) => {
                format!("CAST({literal} AS TIME({digits}))")
            }
            (Dialect::MySql, DataType::DateTime(digits) | DataType::Timestamp(digits)) => {
                format!("CAST({literal} AS DATETIME({digits}))")
            }
            _ if matches!(collation, "" | "-" | "binary" | "\"default\"") => literal,
            (Dialect::MySql, _) => {
                let charset = collation.split('_').next().unwrap_or_default();
                format!("CONVERT({literal} USING {charset}) COLLATE {collation}")
            }
            _ => format!("{literal} COLLATE {collation}"),
        }
    }

    /// Whether its ON allows a column only one of the values that a unique index tells apart. As a
    /// number, or in another collation, several texts are one.
    pub(super) fn is_fixed(&self, own: Field) -> bool {
        let (column, collations) = (self.column(own), self.collations.get(&own));
        let is_exact = |term| {
            let is_like = |other: &Column| is_alike(other.data_type(), column.data_type());
            collations.is_none_or(|[plain, joined]| {
                plain == joined && self.counterpart(term, own).is_none_or(is_like)
            })
        };
        self.joins[own.join].on.iter().any(|term| term.other_side(own).is_some() && is_exact(term))
    }
}
