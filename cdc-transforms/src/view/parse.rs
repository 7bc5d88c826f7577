//! Takes the SELECT apart, and refuses what could not be kept up to date.

use cdc_core::{Error, Result, source::Dialect};
use sqlparser::{
    ast::{
        self, BinaryOperator, Distinct, Expr, GroupByExpr, JoinConstraint, JoinOperator,
        ObjectName, Select, SelectItem, SelectItemQualifiedWildcardKind, SetExpr, Statement,
        TableFactor,
    },
    dialect::{MySqlDialect, PostgreSqlDialect},
    parser::{Parser, ParserOptions},
    tokenizer::{Token, Tokenizer},
};

use super::fragment::{FOLDING, Fragment, Path, name_of, refusal};

const LONGEST_SQL: usize = 32 << 10;
const JOINS: &str = "write each table after the first as JOIN or LEFT JOIN, with ON or USING";

pub(super) struct ParsedSelect {
    pub(super) dialect: Dialect,
    pub(super) tables: Vec<Table>,
    pub(super) items: Vec<Item>,
    pub(super) filter: Option<Fragment<Path>>,
}

pub(super) struct Table {
    pub(super) namespace: Option<String>,
    pub(super) name: String,
    pub(super) alias: String,
    pub(super) is_left: bool,
    pub(super) on: Vec<Term<Path>>,
    pub(super) using: Vec<String>,
}

/// One of the conditions that an ON has between its ANDs.
#[derive(Clone)]
pub(super) enum Term<Hole> {
    Equal([Fragment<Hole>; 2]),
    Other(Fragment<Hole>),
}

pub(super) enum Item {
    Named(String, Fragment<Path>),
    /// Every column of the table with this name, or of all.
    All(Option<Path>),
}

impl<Hole> Term<Hole> {
    pub(super) fn holes(&self) -> impl Iterator<Item = &Hole> {
        let fragments = match self {
            Self::Equal(sides) => &sides[..],
            Self::Other(whole) => std::slice::from_ref(whole),
        };
        fragments.iter().flat_map(|fragment| &fragment.holes)
    }

    pub(super) fn render(&self, mut fill: impl FnMut(&Hole) -> String) -> String {
        match self {
            Self::Equal([left, right]) => {
                format!("({} = {})", left.render(&mut fill), right.render(&mut fill))
            }
            Self::Other(whole) => format!("({})", whole.render(fill)),
        }
    }
}

impl ParsedSelect {
    pub(super) fn new(sql: &str, dialect: Dialect) -> Result<Self> {
        let Select { projection, mut from, selection, .. } = select(statement(sql, dialect)?)?;
        let (Some(first), []) = (from.pop(), &from[..]) else {
            return Err(refusal("a comma between tables, or no FROM", JOINS));
        };
        let mut tables = vec![table(first.relation, dialect)?];
        for ast::Join { relation, join_operator, .. } in first.joins {
            let mut joined = table(relation, dialect)?;
            if tables.iter().any(|earlier| earlier.alias == joined.alias) {
                return Err(refusal(
                    format_args!("two tables called {}", joined.alias),
                    "give each an alias",
                ));
            }
            joined.is_left =
                matches!(join_operator, JoinOperator::Left(_) | JoinOperator::LeftOuter(_));
            match constraint(join_operator) {
                Some(JoinConstraint::On(condition)) => joined.on = terms(condition, dialect)?,
                Some(JoinConstraint::Using(names)) => {
                    joined.using = names.iter().flat_map(|it| path(it, dialect)).collect()
                }
                _ => {
                    return Err(refusal(
                        format_args!("the kind of join that {} has", joined.alias),
                        JOINS,
                    ));
                }
            }
            tables.push(joined);
        }
        let items = projection.into_iter().map(|it| item(it, dialect)).collect::<Result<_>>()?;
        let filter = selection.map(|it| Fragment::of(it, dialect)).transpose()?;
        Ok(Self { dialect, tables, items, filter })
    }
}

fn statement(sql: &str, dialect: Dialect) -> Result<ast::Query> {
    if sql.len() > LONGEST_SQL || sql.contains('\0') {
        return Err(Error::fatal("a query is at most 32 KiB, and has no zero byte"));
    }
    let grammar: &dyn sqlparser::dialect::Dialect = match dialect {
        Dialect::MySql => &MySqlDialect {},
        Dialect::Postgres => &PostgreSqlDialect {},
        other => {
            return Err(Error::fatal(format!("the SQL of {other:?} is unknown"))
                .with_hint("upgrade cdc-transforms"));
        }
    };
    // Literals go back to the server as they were written.
    let parser = Parser::new(grammar).with_options(ParserOptions::new().with_unescape(false));
    let mut statements =
        parser.try_with_sql(sql).and_then(|mut it| it.parse_statements()).map_err(|cause| {
            Error::fatal(cause).with_hint(
                "if the server takes that, say it in plainer SQL, as with % for MOD and NOT for !",
            )
        })?;
    let (Some(Statement::Query(query)), []) = (statements.pop(), &statements[..]) else {
        return Err(Error::fatal("the query must be one SELECT"));
    };
    // The server gets it as the parser writes it, and that rewrites a few things to other meanings.
    let (given, written) = (words(sql, grammar), words(&query.to_string(), grammar));
    match (0..given.len()).find(|index| given.get(*index) != written.get(*index)) {
        Some(index) => Err(Error::fatal(format!(
            "cannot pass this on as it is written: {:.60}",
            given[index..].join(" ")
        ))
        .with_hint("say it in plainer SQL, as with CAST(x AS BINARY) for BINARY x")),
        None => Ok(*query),
    }
}

/// Without those that change nothing.
fn words(sql: &str, grammar: &dyn sqlparser::dialect::Dialect) -> Vec<String> {
    let tokens = Tokenizer::new(grammar, sql).with_unescape(false).tokenize().unwrap_or_default();
    let tokens =
        tokens.into_iter().filter(|it| !matches!(it, Token::Whitespace(_) | Token::SemiColon));
    let words = tokens.map(|token| token.to_string().to_uppercase());
    words.filter(|word| !matches!(&**word, "AS" | "INNER" | "OUTER")).collect()
}

fn select(query: ast::Query) -> Result<Select> {
    let SetExpr::Select(select) = *query.body else {
        return Err(refusal("UNION, or anything but a plain SELECT", "make a view of each SELECT"));
    };
    let is_grouped = !matches!(&select.group_by, GroupByExpr::Expressions(by, _) if by.is_empty());
    let clauses = [
        (query.with.is_some(), "WITH", "join the tables themselves"),
        (
            query.order_by.is_some(),
            "ORDER BY",
            "remove it: arrays are in the order of their rows' keys",
        ),
        (
            query.limit_clause.is_some() || query.fetch.is_some(),
            "LIMIT",
            "choose its rows with WHERE",
        ),
        (
            !query.locks.is_empty() || select.into.is_some(),
            "FOR UPDATE, FOR SHARE or INTO",
            "remove it",
        ),
        (is_grouped || select.having.is_some(), "GROUP BY or HAVING", FOLDING),
        (
            matches!(select.distinct, Some(Distinct::Distinct | Distinct::On(_))),
            "DISTINCT",
            FOLDING,
        ),
        (!select.named_window.is_empty() || select.qualify.is_some(), "a window", FOLDING),
        (!select.connect_by.is_empty() || select.top.is_some(), "CONNECT BY or TOP", "remove it"),
    ];
    match clauses.into_iter().find(|(is_there, ..)| *is_there) {
        Some((_, clause, hint)) => Err(refusal(clause, hint)),
        None => Ok(*select),
    }
}

fn constraint(operator: JoinOperator) -> Option<JoinConstraint> {
    use JoinOperator::*;
    match operator {
        Join(it) | Inner(it) | StraightJoin(it) | Left(it) | LeftOuter(it) => Some(it),
        _ => None,
    }
}

fn path(name: &ObjectName, dialect: Dialect) -> Path {
    name.0.iter().filter_map(|part| part.as_ident()).map(|it| name_of(it, dialect)).collect()
}

/// A hint at an index is left out, since the view's own queries go by other ones.
fn table(factor: TableFactor, dialect: Dialect) -> Result<Table> {
    let TableFactor::Table {
        name, alias, args: None, sample: None, version: None, partitions, ..
    } = factor
    else {
        return Err(refusal(
            "a subquery, a function or parentheses in place of a table",
            "join the tables themselves: several rows for one key fold into arrays",
        ));
    };
    let mut parts = path(&name, dialect);
    let is_plain = partitions.is_empty() && alias.iter().all(|it| it.columns.is_empty());
    let (Some(name), namespace, [], true) = (parts.pop(), parts.pop(), &parts[..], is_plain) else {
        return Err(refusal(
            format_args!("{name} as it is written"),
            "write [namespace.]table [alias]",
        ));
    };
    let alias = alias.map_or_else(|| name.clone(), |it| name_of(&it.name, dialect));
    Ok(Table { namespace, name, alias, is_left: false, on: Vec::new(), using: Vec::new() })
}

fn terms(condition: Expr, dialect: Dialect) -> Result<Vec<Term<Path>>> {
    let (mut terms, mut rest) = (Vec::new(), vec![condition]);
    while let Some(next) = rest.pop() {
        match next {
            Expr::Nested(inner) => rest.push(*inner),
            Expr::BinaryOp { left, op: BinaryOperator::And, right } => rest.extend([*right, *left]),
            Expr::BinaryOp { left, op: BinaryOperator::Eq, right } => {
                terms.push(Term::Equal([
                    Fragment::of(*left, dialect)?,
                    Fragment::of(*right, dialect)?,
                ]));
            }
            other => terms.push(Term::Other(Fragment::of(other, dialect)?)),
        }
    }
    Ok(terms)
}

fn item(item: SelectItem, dialect: Dialect) -> Result<Item> {
    match item {
        SelectItem::ExprWithAlias { expr, alias } => {
            Ok(Item::Named(name_of(&alias, dialect), Fragment::of(expr, dialect)?))
        }
        SelectItem::UnnamedExpr(expression) => {
            let (written, fragment) = (expression.to_string(), Fragment::of(expression, dialect)?);
            let name = fragment.as_column().and_then(|path| path.last()).cloned();
            let unnamed = || {
                Error::fatal(format!("{written:.100} has no name")).with_hint("add AS and a name")
            };
            Ok(Item::Named(name.ok_or_else(unnamed)?, fragment))
        }
        SelectItem::Wildcard(_) => Ok(Item::All(None)),
        SelectItem::QualifiedWildcard(SelectItemQualifiedWildcardKind::ObjectName(name), _) => {
            Ok(Item::All(Some(path(&name, dialect))))
        }
        other => Err(refusal(format_args!("{:.100}", other.to_string()), "name each column")),
    }
}
