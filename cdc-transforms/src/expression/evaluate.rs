//! Runs a compiled expression. NULL is unknown, as in SQL, except to `==` and `!=`.

use std::{cmp::Ordering, collections::BTreeSet};

use cdc_core::{Error, Op, Result, Value};
use regex::Regex;

use super::functions::{Function, part};
use crate::{
    images::{Images, Side},
    operand::{Arithmetic, Operand},
    transition::{Direction, changed, crossed},
};

/// An expression for one table.
pub(crate) struct Condition {
    pub(super) root: Node,
    /// The indexes of the columns that it reads.
    pub(super) read: BTreeSet<usize>,
    /// The columns that it reads and the table lacks.
    pub(super) missing: BTreeSet<String>,
    /// It is about a change from old values.
    pub(crate) is_transition: bool,
    /// It reads old values that only a whole old row has.
    pub(crate) needs_old_row: bool,
}

pub(super) enum Node {
    Constant(Operand<'static>),
    /// With no side, it is of the row that is being tested.
    Column(Option<Side>, usize),
    Has(Option<Side>, usize),
    Missing(String),
    Op,
    Local(usize),
    Changed(usize),
    Crossed(usize, Direction, Box<Node>),
    Not(Box<Node>),
    /// `||` if it is decided by true, and `&&` if by false.
    Logic(bool, Box<[Node; 2]>),
    Choice(Box<[Node; 3]>),
    Equal(Box<[Node; 2]>),
    Order(fn(Ordering) -> bool, Box<[Node; 2]>),
    Compute(Arithmetic, Box<[Node; 2]>),
    Within(Box<[Node; 2]>),
    Part(Box<[Node; 2]>),
    List(Vec<Node>),
    Call(&'static Function, Vec<Node>),
    Matches(Box<Node>, Regex),
    /// A list, a first total, the next total, and the result. The total and the element are locals.
    Fold(Box<[Node; 4]>),
}

struct Context<'a> {
    images: &'a Images<'a>,
    row: Side,
    locals: Vec<Operand<'a>>,
}

impl Condition {
    /// `row` is the image that the variable of that name stands for.
    #[inline]
    pub(crate) fn holds(&self, images: &Images<'_>, row: Side) -> Result<bool> {
        Ok(self.root.truth(&mut Context { images, row, locals: Vec::new() })? == Some(true))
    }
}

impl Node {
    fn truth<'a>(&'a self, cx: &mut Context<'a>) -> Result<Option<bool>> {
        Ok(match self {
            Self::Has(side, column) => {
                // A filter that took an unsent value for none would lose the row's delete.
                let value = match side {
                    Some(side) => cx.images.get(*side, *column),
                    None => cx.images.require(cx.row, *column)?,
                };
                Some(!matches!(value, Value::Absent | Value::Null))
            }
            Self::Changed(column) => Some(changed(cx.images, *column)?),
            Self::Crossed(..) if cx.images.change.op() != Op::Update => Some(false),
            Self::Crossed(column, direction, threshold) => {
                Some(crossed(cx.images, *column, *direction, &threshold.value(cx)?)?)
            }
            Self::Not(inner) => inner.truth(cx)?.map(|truth| !truth),
            // A side that decides it does so even if the other fails, as CEL has it.
            Self::Logic(decider, sides) => match sides[0].truth(cx) {
                Ok(left) if left == Some(*decider) => left,
                left => match sides[1].truth(cx) {
                    Ok(right) if right == Some(*decider) => right,
                    right => left?.and(right?),
                },
            },
            Self::Equal(sides) => Some(sides[0].value(cx)?.equals(&sides[1].value(cx)?)),
            Self::Order(holds, sides) => {
                sides[0].value(cx)?.order(&sides[1].value(cx)?)?.map(holds)
            }
            Self::Within(sides) => match (sides[0].value(cx)?, sides[1].value(cx)?) {
                (_, Operand::Null) => None,
                (wanted, Operand::List(all)) => Some(all.iter().any(|it| it.equals(&wanted))),
                (key, object @ Operand::Object(_)) => {
                    Some(!matches!(part(object, &key)?, Operand::Null))
                }
                (wanted, other) => return Err(wanted.type_mismatch("use `in` on", &other)),
            },
            Self::Matches(text, pattern) => match text.value(cx)? {
                Operand::Null => None,
                Operand::Text(text) => Some(pattern.is_match(&text)),
                other => return Err(unwanted("text", &other)),
            },
            _ => match self.value(cx)? {
                Operand::Null => None,
                Operand::Bool(truth) => Some(truth),
                other => return Err(unwanted("a boolean", &other)),
            },
        })
    }

    fn value<'a>(&'a self, cx: &mut Context<'a>) -> Result<Operand<'a>> {
        Ok(match self {
            Self::Constant(constant) => constant.borrowed(),
            Self::Column(side, column) => {
                Operand::of(cx.images.require(side.unwrap_or(cx.row), *column)?)?
            }
            Self::Missing(name) => {
                return Err(Error::fatal(format!("the table has no column {name}"))
                    .with_hint("if DDL has renamed it, edit the condition"));
            }
            Self::Op => Operand::Text(cx.images.change.op().to_string().into()),
            Self::Local(index) => cx.locals[*index].clone(),
            Self::Choice(parts) => {
                let [condition, then, otherwise] = &**parts;
                if condition.truth(cx)? == Some(true) { then } else { otherwise }.value(cx)?
            }
            Self::Compute(operation, sides) => {
                sides[0].value(cx)?.compute(*operation, sides[1].value(cx)?)?
            }
            Self::Part(sides) => part(sides[0].value(cx)?, &sides[1].value(cx)?)?,
            Self::List(elements) => Operand::List(values(elements, cx)?),
            Self::Call(function, arguments) => function.call(&values(arguments, cx)?)?,
            Self::Fold(parts) => {
                let depth = cx.locals.len();
                let result = fold(parts, cx);
                cx.locals.truncate(depth);
                result?
            }
            Self::Has(..)
            | Self::Changed(_)
            | Self::Crossed(..)
            | Self::Not(_)
            | Self::Logic(..)
            | Self::Equal(_)
            | Self::Order(..)
            | Self::Within(_)
            | Self::Matches(..) => self.truth(cx)?.map_or(Operand::Null, Operand::Bool),
        })
    }
}

fn values<'a>(nodes: &'a [Node], cx: &mut Context<'a>) -> Result<Vec<Operand<'a>>> {
    nodes.iter().map(|node| node.value(cx)).collect()
}

fn fold<'a>(
    [list, first, next, result]: &'a [Node; 4],
    cx: &mut Context<'a>,
) -> Result<Operand<'a>> {
    let elements = match list.value(cx)? {
        Operand::List(elements) => elements,
        Operand::Null => return Ok(Operand::Null),
        other => return Err(unwanted("a list", &other)),
    };
    let (total, first) = (cx.locals.len(), first.value(cx)?);
    cx.locals.extend([first, Operand::Null]);
    for element in elements {
        cx.locals[total + 1] = element;
        cx.locals[total] = next.value(cx)?;
    }
    result.value(cx)
}

#[cold]
fn unwanted(wanted: &str, found: &Operand<'_>) -> Error {
    Error::fatal(format!("expected {wanted}, and found {}", found.kind()))
}
