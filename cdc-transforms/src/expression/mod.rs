//! Conditions in CEL.
//!
//! The `cel` crate parses them, but its evaluator has no decimals and wants each row copied into a
//! map. So the syntax tree is checked against a table once, and then run on the batch itself.

mod compile;
mod evaluate;
mod functions;
mod kind;

use cdc_core::{Error, Plan, Result, TableSchema, transform::PlannedTable};
use cel::{IdedExpr, common::ast::SourceInfo, parser::Parser};

pub(crate) use self::evaluate::Condition;
use crate::scope::Scope;

const LONGEST: usize = 4096;
const DEEPEST: u16 = 48;
const PARSER_STACK: usize = 128 << 20;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Subject {
    /// With `old`, `new` and `op`.
    Change,
    /// With `row`.
    Row,
}

pub(crate) struct Expression {
    tree: IdedExpr,
    source: SourceInfo,
    subject: Subject,
}

/// How a rule or a filter stands to one table.
pub(crate) enum Bound {
    Outside,
    /// It covers the table, and has no expression.
    Inside,
    To(Condition),
}

impl Bound {
    pub(crate) fn new(
        table: &TableSchema,
        scope: &Scope,
        test: Option<&Expression>,
    ) -> Result<Self> {
        match (scope.covers(table)?, test) {
            (false, _) => Ok(Self::Outside),
            (true, None) => Ok(Self::Inside),
            (true, Some(expression)) => expression.bind(table).map(Self::To),
        }
    }
}

impl Expression {
    pub(crate) fn parse(text: &str, subject: Subject) -> Result<Self> {
        if text.len() > LONGEST {
            return Err(Error::fatal(format!("an expression has at most {LONGEST} bytes")));
        }
        // The parser takes much stack for each level of nesting, and the caller's may be small.
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(PARSER_STACK);
            let parsing = thread.spawn_scoped(scope, || Self::parse_here(text, subject));
            parsing
                .map_err(Error::fatal)?
                .join()
                .map_err(|_| Error::fatal("this is not valid CEL"))?
        })
    }

    fn parse_here(text: &str, subject: Subject) -> Result<Self> {
        let parser = Parser::new().max_recursion_depth(DEEPEST).enable_ident_escape_syntax(true);
        let (tree, source) = parser.parse_with_source_info(text).map_err(|errors| {
            let first = errors.errors.first();
            let cause = first.map(|it| {
                format!(" at column {}: {:.200}", it.pos.1, it.msg.split(" expecting {").next().unwrap_or_default())
            });
            Error::fatal(format!("this is not valid CEL{}", cause.unwrap_or_default()))
                .with_hint("write ==, !=, &&, ||, !, == null, in [1, 2] and .startsWith(…), and put text in straight quotes")
        })?;
        let expression = Self { tree, source, subject };
        expression.bind(&*TableSchema::new("", "", Vec::new(), Vec::new())?)?;
        Ok(expression)
    }

    pub(crate) fn text(&self) -> &str {
        &self.source.source
    }

    fn bind(&self, table: &TableSchema) -> Result<Condition> {
        compile::compile(self, table)
    }

    /// Tries it on each table, and doubts any column that one of them lacks.
    pub(crate) fn plan(
        &self,
        (scope, owner): (&Scope, &str),
        plan: &mut Plan,
        mut note: impl FnMut(&mut PlannedTable, &Condition),
    ) -> Result<()> {
        let mut doubts = Vec::new();
        for table in scope.tables(plan)? {
            let name = table.schema().full_name().to_string();
            let condition = self.bind(table.schema());
            let condition =
                condition.map_err(|it| it.context(format_args!("{owner}, on {name}")))?;
            let missing = condition.missing.iter();
            doubts.extend(
                missing.map(|column| format!("{owner} reads {column}, which {name} lacks")),
            );
            condition.read.iter().for_each(|column| table.read_column(*column));
            note(table, &condition);
        }
        doubts.into_iter().for_each(|doubt| plan.report_unmatched(doubt));
        Ok(())
    }
}
