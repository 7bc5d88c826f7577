//! An expression as text, with holes for its columns.

use std::ops::ControlFlow;

use cdc_core::{Error, Result, source::Dialect};
use sqlparser::ast::{
    AccessExpr, BinaryOperator, DataType, Expr, Function, FunctionArg, FunctionArgExpr,
    FunctionArguments, Ident, Query, Value, VisitMut, VisitorMut,
};

/// It cannot be in the SQL.
const MARK: char = '\0';

pub(super) const FOLDING: &str =
    "select the columns as they are: several rows for one key fold into arrays";
const AGGREGATES: &str = "array_agg avg bit_and bit_or bit_xor bool_and bool_or count every \
    group_concat json_agg json_arrayagg json_object_agg json_objectagg jsonb_agg jsonb_object_agg \
    max min string_agg sum";
const UNSTEADY: &str = "clock_timestamp curdate current_date current_time current_timestamp \
    curtime gen_random_uuid localtime localtimestamp nextval now rand random statement_timestamp \
    sysdate timeofday transaction_timestamp utc_date utc_time utc_timestamp uuid uuid_short uuidv4 \
    uuidv7";
const WITH_ROWS: &str = "generate_series generate_subscripts json_array_elements \
    json_array_elements_text json_each json_each_text json_object_keys jsonb_array_elements \
    jsonb_array_elements_text jsonb_each jsonb_each_text jsonb_object_keys jsonb_path_query \
    regexp_matches regexp_split_to_table string_to_table unnest";
const RELATIVE_TIMES: [&str; 4] = ["'now'", "'today'", "'tomorrow'", "'yesterday'"];
/// Their first argument looks like a column, and is a keyword.
const WITH_UNITS: &str = "get_format timestampadd timestampdiff";

/// There is one more text than there are holes.
#[derive(Clone, PartialEq)]
pub(super) struct Fragment<Hole> {
    texts: Vec<String>,
    pub(super) holes: Vec<Hole>,
}

/// The parts of a column's name.
pub(super) type Path = Vec<String>;

impl<Hole> Fragment<Hole> {
    pub(super) fn column(hole: Hole) -> Self {
        Self { texts: vec![String::new(); 2], holes: vec![hole] }
    }

    pub(super) fn as_column(&self) -> Option<&Hole> {
        let is_bare = self.texts.iter().all(|text| text.chars().all(|it| "()".contains(it)));
        self.holes.first().filter(|_| self.holes.len() == 1 && is_bare)
    }

    pub(super) fn bind<New>(
        &self,
        find: impl FnMut(&Hole) -> Result<New>,
    ) -> Result<Fragment<New>> {
        let holes = self.holes.iter().map(find).collect::<Result<_>>()?;
        Ok(Fragment { texts: self.texts.clone(), holes })
    }

    pub(super) fn render(&self, mut fill: impl FnMut(&Hole) -> String) -> String {
        let rest = self.holes.iter().zip(&self.texts[1..]);
        rest.fold(self.texts[0].clone(), |sql, (hole, text)| sql + &fill(hole) + text)
    }
}

/// As the server takes it. The parser has left a doubled quote as it was.
pub(super) fn name_of(Ident { value, quote_style, .. }: &Ident, dialect: Dialect) -> String {
    match quote_style {
        Some(quote) => value.replace(&format!("{quote}{quote}"), &quote.to_string()),
        None if dialect == Dialect::Postgres => value.to_ascii_lowercase(),
        None => value.clone(),
    }
}

pub(super) fn refusal(what: impl std::fmt::Display, hint: &str) -> Error {
    Error::fatal(format!("a view cannot have {what}")).with_hint(hint)
}

fn unsteady(what: impl std::fmt::Display) -> Error {
    refusal(
        format_args!("{what}, whose value changes with no word in the log"),
        "deliver the column itself, and work that out when it is read",
    )
}

/// Postgres reads a few words as times, where a time is wanted.
fn refuse_relative(text: &dyn std::fmt::Display, data_type: &DataType) -> Result<()> {
    let is_time =
        matches!(data_type, DataType::Date | DataType::Time(..) | DataType::Timestamp(..));
    match is_time && RELATIVE_TIMES.contains(&&*text.to_string().to_lowercase()) {
        true => Err(unsteady(text)),
        false => Ok(()),
    }
}

impl Fragment<Path> {
    /// Refuses an expression whose value can change while its columns do not.
    pub(super) fn of(mut expression: Expr, dialect: Dialect) -> Result<Self> {
        let mut marker = Marker { dialect, marked: Vec::new() };
        if let ControlFlow::Break(error) = expression.visit(&mut marker) {
            return Err(error);
        }
        let (sql, mut text) = (expression.to_string(), String::new());
        let mut fragment = Self { texts: Vec::new(), holes: Vec::new() };
        for (turn, part) in sql.split(MARK).enumerate() {
            match part.parse().ok().and_then(|index: usize| marker.marked.get(index)) {
                _ if turn % 2 == 0 => text += part,
                Some(Marked::Word(word)) => text += word,
                Some(Marked::Column(path)) => {
                    fragment.texts.push(std::mem::take(&mut text));
                    fragment.holes.push(path.clone());
                }
                None => return Err(Error::fatal("the query has a zero byte")),
            }
        }
        fragment.texts.push(text);
        Ok(fragment)
    }
}

enum Marked {
    Column(Path),
    /// A name that is no column's.
    Word(String),
}

struct Marker {
    dialect: Dialect,
    marked: Vec<Marked>,
}

impl Marker {
    fn mark(&mut self, what: Marked) -> Expr {
        self.marked.push(what);
        Expr::Identifier(Ident::new(format!("{MARK}{}{MARK}", self.marked.len() - 1)))
    }

    fn column(&mut self, parts: &[Ident]) -> Expr {
        self.mark(Marked::Column(parts.iter().map(|part| name_of(part, self.dialect)).collect()))
    }

    fn keep(&mut self, expression: &mut Expr) {
        if let Expr::Identifier(word) = expression {
            *expression = self.mark(Marked::Word(word.to_string()));
        }
    }

    fn function(&mut self, function: &mut Function) -> Result<()> {
        let name = function.name.0.last().and_then(|part| part.as_ident());
        let name = name.map(|it| it.value.to_lowercase()).unwrap_or_default();
        let is_among = |names: &str| names.split(' ').any(|other| other == name);
        let arguments = match &mut function.args {
            FunctionArguments::List(list) => &mut list.args[..],
            _ => &mut [],
        };
        if function.over.is_some() || is_among(AGGREGATES) {
            return Err(refusal(format_args!("{name}(), which reads several rows"), FOLDING));
        }
        let is_of_now = matches!((&*name, arguments.len()), ("unix_timestamp", 0) | ("age", 1));
        if is_among(UNSTEADY) || is_of_now {
            return Err(unsteady(format_args!("{name}()")));
        }
        if is_among(WITH_ROWS) {
            return Err(refusal(
                format_args!("{name}(), which returns rows"),
                "select the array itself",
            ));
        }
        for (index, argument) in arguments.iter_mut().enumerate() {
            match argument {
                FunctionArg::ExprNamed { name, .. }
                    if self.dialect == Dialect::Postgres && !name_is_key(&function.name) =>
                {
                    self.keep(name)
                }
                FunctionArg::Unnamed(FunctionArgExpr::Expr(unit))
                    if index == 0 && is_among(WITH_UNITS) =>
                {
                    self.keep(unit)
                }
                FunctionArg::Unnamed(FunctionArgExpr::Expr(_)) => {}
                FunctionArg::Unnamed(_) => {
                    return Err(refusal("* in a function", "name the columns"));
                }
                _ => {}
            }
        }
        Ok(())
    }

    fn expression(&mut self, expression: &mut Expr) -> Result<()> {
        match expression {
            Expr::Identifier(name) if name.value.starts_with(MARK) => {}
            Expr::Identifier(name) => *expression = self.column(std::slice::from_ref(name)),
            Expr::CompoundIdentifier(parts) => *expression = self.column(parts),
            // In `u.tags[1]` the column is `u.tags`.
            Expr::CompoundFieldAccess { root, access_chain } => {
                if let Expr::Identifier(first) = &**root {
                    let mut parts = vec![first.clone()];
                    while let Some(AccessExpr::Dot(Expr::Identifier(part))) = access_chain.first() {
                        parts.push(part.clone());
                        access_chain.remove(0);
                    }
                    **root = self.column(&parts);
                }
                for access in access_chain {
                    if let AccessExpr::Dot(field) = access {
                        self.keep(field);
                    }
                }
            }
            Expr::Function(function) => self.function(function)?,
            // The parser does not bind these as the server does.
            Expr::BinaryOp {
                op: op @ (BinaryOperator::StringConcat | BinaryOperator::Xor),
                ..
            } if self.dialect == Dialect::MySql => {
                return Err(refusal(op, "write it with CONCAT, OR or <>"));
            }
            Expr::Value(it) if matches!(it.value, Value::Placeholder(_)) => {
                return Err(refusal(format_args!("the parameter {it}"), "put its value there"));
            }
            Expr::Cast { expr, data_type, .. } if matches!(**expr, Expr::Value(_)) => {
                refuse_relative(expr, data_type)?
            }
            Expr::TypedString(typed) => refuse_relative(&typed.value, &typed.data_type)?,
            // The parser would write `0x2` as `X'2'`, which is another thing.
            Expr::Value(it)
                if let Value::HexStringLiteral(digits) = &it.value
                    && it.span.end.column == it.span.start.column + digits.len() as u64 + 2 =>
            {
                *expression = self.mark(Marked::Word(format!("0x{digits}")));
            }
            Expr::MatchAgainst { .. } => return Err(refusal("MATCH", "search the view itself")),
            Expr::Wildcard(_) | Expr::QualifiedWildcard(..) => {
                return Err(refusal("* in an expression", "name the columns"));
            }
            _ => {}
        }
        Ok(())
    }
}

/// In `json_object(a: b)` the left side is a value.
fn name_is_key(function: &sqlparser::ast::ObjectName) -> bool {
    function.to_string().eq_ignore_ascii_case("json_object")
}

impl VisitorMut for Marker {
    type Break = Error;

    fn pre_visit_query(&mut self, _query: &mut Query) -> ControlFlow<Error> {
        ControlFlow::Break(refusal(
            "a subquery",
            "join its table: several rows for one key fold into arrays",
        ))
    }

    fn pre_visit_expr(&mut self, expression: &mut Expr) -> ControlFlow<Error> {
        self.expression(expression).map_or_else(ControlFlow::Break, ControlFlow::Continue)
    }
}
