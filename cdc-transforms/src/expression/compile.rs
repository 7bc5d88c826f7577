//! From CEL's syntax tree to nodes that read one table's columns by their index.

use std::{cmp::Ordering, collections::BTreeSet};

use cdc_core::{Error, Result, TableSchema};
use cel::{
    IdedExpr,
    common::ast::{CallExpr, ComprehensionExpr, Expr, LiteralValue, operators as cel_operator},
};
use regex::Regex;

use super::{
    DEEPEST, Expression, Subject,
    evaluate::{Condition, Node},
    functions::FUNCTIONS,
    kind::Kind,
};
use crate::{
    images::Side,
    operand::{Arithmetic, Operand},
    transition::Direction,
};

const OPERATIONS: [&str; 4] = ["read", "insert", "update", "delete"];

type Typed = (Node, Kind);

struct Compiler<'a> {
    expression: &'a Expression,
    table: &'a TableSchema,
    depth: u16,
    locals: Vec<&'a str>,
    read: BTreeSet<usize>,
    missing: BTreeSet<String>,
    /// The columns that it tests with `has`, and so does not count on.
    optional: BTreeSet<String>,
    is_transition: bool,
    needs_old_row: bool,
}

pub(super) fn compile(expression: &Expression, table: &TableSchema) -> Result<Condition> {
    let mut compiler = Compiler {
        expression,
        table,
        depth: 0,
        locals: Vec::new(),
        read: BTreeSet::new(),
        missing: BTreeSet::new(),
        optional: BTreeSet::new(),
        is_transition: false,
        needs_old_row: false,
    };
    let root = compiler.typed(&expression.tree, &[Kind::Bool], "a condition")?;
    let Compiler { read, missing, optional, is_transition, needs_old_row, .. } = compiler;
    Ok(Condition { root, read, missing: &missing - &optional, is_transition, needs_old_row })
}

impl<'a> Compiler<'a> {
    fn typed(&mut self, tree: &'a IdedExpr, allowed: &[Kind], user: &str) -> Result<Node> {
        let (node, kind) = self.node(tree)?;
        kind.require(allowed, user).map(|()| node)
    }

    fn node(&mut self, tree: &'a IdedExpr) -> Result<Typed> {
        self.depth += 1;
        let typed = match &tree.expr {
            _ if self.depth > DEEPEST => Err(Error::fatal("the condition is nested too deeply")),
            Expr::Literal(literal) => self.literal(literal, tree.id),
            Expr::Ident(name) => self.variable(name),
            Expr::Select(select) => self.select(&select.operand, &select.field, select.test),
            Expr::Call(call) => self.call(call),
            Expr::List(list) => {
                let elements = list.elements.iter().map(|it| Ok(self.node(it)?.0));
                Ok((Node::List(elements.collect::<Result<_>>()?), Kind::List))
            }
            Expr::Comprehension(comprehension) => self.fold(comprehension),
            _ => Err(Error::fatal("maps and messages cannot be written in a condition")),
        };
        self.depth -= 1;
        typed
    }

    fn literal(&self, literal: &LiteralValue, id: u64) -> Result<Typed> {
        let (constant, kind) = match literal {
            LiteralValue::Null => (Operand::Null, Kind::Any),
            LiteralValue::Boolean(truth) => (Operand::Bool(*truth.inner()), Kind::Bool),
            LiteralValue::Int(number) => (Operand::Int((*number.inner()).into()), Kind::Number),
            LiteralValue::UInt(number) => (Operand::Int((*number.inner()).into()), Kind::Number),
            LiteralValue::String(text) => {
                (Operand::Text(text.inner().to_string().into()), Kind::Text)
            }
            LiteralValue::Bytes(bytes) => {
                (Operand::Bytes(bytes.inner().to_vec().into()), Kind::Bytes)
            }
            // The parser has rounded it, so the digits are read again as they were typed.
            LiteralValue::Double(number) => {
                let (start, last) = self.expression.source.offset_for(id).unwrap_or_default();
                let typed = self.expression.text().get(start as usize..=last as usize);
                let sign = if number.inner().is_sign_negative() { "-" } else { "" };
                let digits = format!("{sign}{}", typed.unwrap_or_default().trim_start_matches('-'));
                (Operand::number(digits.into())?, Kind::Number)
            }
        };
        Ok((Node::Constant(constant), kind))
    }

    fn variable(&self, name: &str) -> Result<Typed> {
        match (self.locals.iter().rposition(|local| *local == name), name, self.expression.subject)
        {
            (Some(index), ..) => Ok((Node::Local(index), Kind::Any)),
            (_, "table", _) => Ok((
                Node::Constant(Operand::Text(self.table.full_name().to_string().into())),
                Kind::Text,
            )),
            (_, "op", Subject::Change) => Ok((Node::Op, Kind::Text)),
            (.., subject) => {
                Err(Error::fatal(format!("{name} means nothing here")).with_hint(match subject {
                    Subject::Change => {
                        "write a column as new.stock or old.stock, text in quotes, and null in lower case"
                    }
                    Subject::Row => "write a column as row.stock, text in quotes, and null in lower case",
                }))
            }
        }
    }

    /// Which row it names, if it names one.
    fn row(&self, tree: &IdedExpr) -> Option<Option<Side>> {
        let Expr::Ident(name) = &tree.expr else { return None };
        match (&**name, self.expression.subject) {
            _ if self.locals.contains(&&**name) => None,
            ("old" | "before", Subject::Change) => Some(Some(Side::Old)),
            ("new" | "after", Subject::Change) => Some(Some(Side::New)),
            ("row", Subject::Row) => Some(None),
            _ => None,
        }
    }

    fn column(&mut self, side: Option<Side>, name: &str) -> Option<(usize, Kind)> {
        self.is_transition |= side == Some(Side::Old);
        let Some(index) = self.table.columns().iter().position(|it| it.name() == name) else {
            self.missing.insert(name.into());
            return None;
        };
        self.read.insert(index);
        self.needs_old_row |= side != Some(Side::New) && !self.table.key().contains(&index);
        Some((index, Kind::of(self.table.columns()[index].data_type())))
    }

    fn select(&mut self, whole: &'a IdedExpr, name: &str, is_test: bool) -> Result<Typed> {
        let Some(side) = self.row(whole) else {
            let (whole, kind) = self.node(whole)?;
            if kind != Kind::Any {
                return Err(Error::fatal(format!("only JSON has parts, such as {name}")));
            }
            let part =
                Node::Part([whole, Node::Constant(Operand::Text(name.to_string().into()))].into());
            return Ok(match is_test {
                true => (
                    Node::Not(Node::Equal([part, Node::Constant(Operand::Null)].into()).into()),
                    Kind::Bool,
                ),
                false => (part, Kind::Any),
            });
        };
        self.optional.extend(is_test.then(|| name.into()));
        Ok(match (self.column(side, name), is_test) {
            (Some((index, _)), true) => (Node::Has(side, index), Kind::Bool),
            (Some((index, kind)), false) => (Node::Column(side, index), kind),
            (None, true) => (Node::Constant(Operand::Bool(false)), Kind::Bool),
            (None, false) => (Node::Missing(name.into()), Kind::Any),
        })
    }

    fn call(&mut self, call: &'a CallExpr) -> Result<Typed> {
        use cel_operator::*;
        let arguments: Vec<_> = call.target.as_deref().into_iter().chain(&call.args).collect();
        let (name, truth) = (&*call.func_name, &[Kind::Bool]);
        let symbol = name.trim_matches(['_', '@']);
        let node = match (name, &arguments[..]) {
            (LOGICAL_NOT, [inner]) => Node::Not(self.typed(inner, truth, symbol)?.into()),
            (LOGICAL_AND | LOGICAL_OR, [left, right]) => {
                let sides = [self.typed(left, truth, symbol)?, self.typed(right, truth, symbol)?];
                Node::Logic(name == LOGICAL_OR, sides.into())
            }
            (EQUALS, [left, right]) => Node::Equal(self.alike(left, right, symbol)?.0),
            (NOT_EQUALS, [left, right]) => {
                Node::Not(Node::Equal(self.alike(left, right, symbol)?.0).into())
            }
            (LESS | LESS_EQUALS | GREATER | GREATER_EQUALS, [left, right]) => {
                let holds = match name {
                    LESS => Ordering::is_lt,
                    LESS_EQUALS => Ordering::is_le,
                    GREATER => Ordering::is_gt,
                    _ => Ordering::is_ge,
                };
                Node::Order(holds, self.alike(left, right, symbol)?.0)
            }
            (IN, [wanted, all]) => self.within(wanted, all)?,
            ("matches", [text, pattern]) => {
                let pattern = Regex::new(constant(pattern, name)?).map_err(Error::fatal)?;
                Node::Matches(self.typed(text, &[Kind::Text], name)?.into(), pattern)
            }
            ("changed" | "fell_below" | "rose_to", _) => self.transition(name, &arguments)?,
            _ => return self.value(name, symbol, &arguments),
        };
        Ok((node, Kind::Bool))
    }

    /// A call that need not give a boolean.
    fn value(&mut self, name: &str, symbol: &str, arguments: &[&'a IdedExpr]) -> Result<Typed> {
        use cel_operator::*;
        Ok(match (name, arguments) {
            (CONDITIONAL, [condition, then, otherwise]) => {
                let condition = self.typed(condition, &[Kind::Bool], "?")?;
                let (sides, kind) = self.alike(then, otherwise, ":")?;
                let [then, otherwise] = *sides;
                (Node::Choice([condition, then, otherwise].into()), kind)
            }
            (NEGATE, [inner]) => {
                let sides =
                    [Node::Constant(Operand::Int(0)), self.typed(inner, &[Kind::Number], symbol)?];
                (Node::Compute(Arithmetic::Subtract, sides.into()), Kind::Number)
            }
            (ADD | SUBSTRACT | MULTIPLY | DIVIDE | MODULO, [left, right]) => {
                let (operation, allowed) = match name {
                    ADD => (Arithmetic::Add, &[Kind::Number, Kind::Text, Kind::List][..]),
                    SUBSTRACT => (Arithmetic::Subtract, &[Kind::Number][..]),
                    MULTIPLY => (Arithmetic::Multiply, &[Kind::Number][..]),
                    DIVIDE => (Arithmetic::Divide, &[Kind::Number][..]),
                    _ => (Arithmetic::Remainder, &[Kind::Number][..]),
                };
                let (sides, kind) = self.alike(left, right, symbol)?;
                kind.require(allowed, symbol)?;
                (Node::Compute(operation, sides), kind)
            }
            (INDEX, [row, column]) if self.row(row).is_some() => {
                self.select(row, constant(column, "a column's name")?, false)?
            }
            (INDEX, [whole, key]) => {
                let sides = [self.typed(whole, &[Kind::List], "[]")?, self.node(key)?.0];
                (Node::Part(sides.into()), Kind::Any)
            }
            ("timestamp", [text]) => {
                let moment = Kind::Moment.parse(constant(text, name)?)?;
                (Node::Constant(moment.unwrap_or(Operand::Null)), Kind::Moment)
            }
            _ => {
                let mut known = FUNCTIONS.iter().filter(|it| it.takes.len() == arguments.len());
                let function = known.find(|it| it.name == name).ok_or_else(|| unknown(name))?;
                let pairs = arguments.iter().zip(function.takes);
                let nodes = pairs.map(|(argument, allowed)| self.typed(argument, allowed, name));
                (Node::Call(function, nodes.collect::<Result<_>>()?), function.gives)
            }
        })
    }

    fn transition(&mut self, name: &str, arguments: &[&'a IdedExpr]) -> Result<Node> {
        if self.expression.subject == Subject::Row {
            return Err(Error::fatal(format!(
                "{name} is for rules, since a row filter sees one row at a time"
            )));
        }
        let (column, threshold) = match (name, arguments) {
            ("changed", [column]) => (column, None),
            ("fell_below" | "rose_to", [column, threshold]) => {
                (column, Some(self.node(threshold)?))
            }
            _ => return Err(unknown(name)),
        };
        let column = match &column.expr {
            Expr::Ident(column) => column,
            Expr::Select(select) if self.row(&select.operand).is_some() => &select.field,
            _ => constant(column, "a column's name")?,
        };
        let direction = if name == "fell_below" { Direction::Down } else { Direction::Up };
        Ok(match (self.column(Some(Side::Old), column), threshold) {
            (None, _) => Node::Missing(column.into()),
            (Some((index, _)), None) => Node::Changed(index),
            (Some((index, kind)), Some(threshold)) => {
                let threshold = meet(threshold, &(Node::Column(None, index), kind), name)?;
                Node::Crossed(index, direction, threshold.0.into())
            }
        })
    }

    fn alike(
        &mut self,
        left: &'a IdedExpr,
        right: &'a IdedExpr,
        user: &str,
    ) -> Result<(Box<[Node; 2]>, Kind)> {
        let (left, right) = (self.node(left)?, self.node(right)?);
        let (left, right) = match left.0 {
            Node::Constant(Operand::Text(_)) => (meet(left, &right, user)?, right),
            _ => meet(right, &left, user).map(|right| (left, right))?,
        };
        Ok(([left.0, right.0].into(), if left.1 == Kind::Any { right.1 } else { left.1 }))
    }

    fn within(&mut self, wanted: &'a IdedExpr, all: &'a IdedExpr) -> Result<Node> {
        let wanted = self.node(wanted)?;
        let all = match &all.expr {
            Expr::List(list) => {
                let elements =
                    list.elements.iter().map(|it| Ok(meet(self.node(it)?, &wanted, "in")?.0));
                Node::List(elements.collect::<Result<_>>()?)
            }
            _ => self.typed(all, &[Kind::List], "in")?,
        };
        Ok(Node::Within([wanted.0, all].into()))
    }

    /// What `exists`, `all` and the other macros stand for.
    fn fold(&mut self, fold: &'a ComprehensionExpr) -> Result<Typed> {
        let list = self.typed(&fold.iter_range, &[Kind::List], "a macro such as exists")?;
        let first = self.node(&fold.accu_init)?.0;
        self.locals.extend([&*fold.accu_var, &*fold.iter_var]);
        let (next, (result, kind)) = (self.node(&fold.loop_step)?.0, self.node(&fold.result)?);
        self.locals.truncate(self.locals.len() - 2);
        Ok((Node::Fold([list, first, next, result].into()), kind))
    }
}

/// Makes it fit to be set against `other`.
fn meet((node, kind): Typed, (other, wanted): &Typed, user: &str) -> Result<Typed> {
    if let Node::Constant(Operand::Text(text)) = &node {
        if matches!(other, Node::Op) && !OPERATIONS.contains(&&**text) {
            return Err(Error::fatal(format!("op is never {text:?}"))
                .with_hint(format!("it is one of {OPERATIONS:?}")));
        }
        if let Some(parsed) = wanted.parse(text)? {
            return Ok((Node::Constant(parsed), *wanted));
        }
    }
    kind.require(&[*wanted], user).map(|()| (node, kind))
}

fn constant<'a>(tree: &'a IdedExpr, user: &str) -> Result<&'a str> {
    match &tree.expr {
        Expr::Literal(LiteralValue::String(text)) => Ok(text.inner()),
        _ => Err(Error::fatal(format!("{user} must be given as text in quotes"))),
    }
}

fn unknown(name: &str) -> Error {
    let others: Vec<_> = FUNCTIONS.iter().map(|function| function.name).collect();
    Error::fatal(format!("there is no function {name}, or none with these arguments")).with_hint(format!(
        "there are changed(column), fell_below(column, threshold), rose_to(column, threshold), has, \
         matches, timestamp, {}",
        others.join(", ")
    ))
}
