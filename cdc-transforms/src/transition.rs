use std::{
    cmp::Ordering,
    fmt::{self, Display},
};

use cdc_core::{Change, Error, Op, Result, Value};

use crate::{
    images::{Images, Side},
    operand::Operand,
};

/// An update, for a [`Rule`](crate::Rule::on_update) to look at.
///
/// Its methods fail if the table has no such column, or if the source did not send the value.
#[derive(Clone, Copy)]
pub struct Transition<'a>(pub(crate) Images<'a>);

#[derive(Clone, Copy)]
pub(crate) enum Direction {
    /// From the threshold or more, to less.
    Down,
    /// From less than the threshold, to that or more.
    Up,
}

impl<'a> Transition<'a> {
    /// The update itself.
    pub fn change(&self) -> Change<'a> {
        self.0.change
    }

    /// The column's old value.
    pub fn before(&self, column: &str) -> Result<Value<'a>> {
        self.0.require(Side::Old, self.index(column)?)
    }

    /// The column's new value.
    pub fn after(&self, column: &str) -> Result<Value<'a>> {
        self.0.require(Side::New, self.index(column)?)
    }

    /// Whether the two differ. NULL is a value like any other, and `1.5` is the same as `1.50`.
    pub fn changed(&self, column: &str) -> Result<bool> {
        changed(&self.0, self.index(column)?)
    }

    /// Whether it went from the threshold or more to less. The threshold is a number or its digits,
    /// as in `30` or `"19.99"`, and every digit counts. A change from or to NULL crosses nothing.
    pub fn fell_below(&self, column: &str, threshold: impl Display) -> Result<bool> {
        self.crossed(column, Direction::Down, threshold.to_string())
    }

    /// The reverse: whether it went from less than the threshold to that or more.
    pub fn rose_to(&self, column: &str, threshold: impl Display) -> Result<bool> {
        self.crossed(column, Direction::Up, threshold.to_string())
    }

    fn crossed(&self, column: &str, direction: Direction, threshold: String) -> Result<bool> {
        let threshold =
            Operand::number(threshold.into()).map_err(|it| it.context("the threshold"))?;
        crossed(&self.0, self.index(column)?, direction, &threshold)
    }

    fn index(&self, name: &str) -> Result<usize> {
        let index = self.0.change.meta().schema().columns().iter().position(|it| it.name() == name);
        index.ok_or_else(|| Error::fatal(format!("the table has no column {name}")))
    }
}

/// The old and the new value, unless it is known that there was no change.
#[inline]
fn both<'a>(images: &Images<'a>, column: usize) -> Result<Option<[Value<'a>; 2]>> {
    if images.change.op() != Op::Update || images.leaves_alone(column) {
        return Ok(None);
    }
    let [old, new] = [images.require(Side::Old, column)?, images.require(Side::New, column)?];
    Ok((old != new).then_some([old, new]))
}

#[inline]
pub(crate) fn changed(images: &Images<'_>, column: usize) -> Result<bool> {
    let Some([old, new]) = both(images, column)? else { return Ok(false) };
    Ok(!Operand::of(old)?.equals(&Operand::of(new)?))
}

#[inline]
pub(crate) fn crossed<'a>(
    images: &Images<'a>,
    column: usize,
    direction: Direction,
    threshold: &Operand<'a>,
) -> Result<bool> {
    let Some([old, new]) = both(images, column)? else { return Ok(false) };
    let [high, low] = match direction {
        Direction::Down => [old, new],
        Direction::Up => [new, old],
    };
    Ok(Operand::of(low)?.order(threshold)?.is_some_and(Ordering::is_lt)
        && Operand::of(high)?.order(threshold)?.is_some_and(Ordering::is_ge))
}

impl fmt::Debug for Transition<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Transition").field(&self.0.change).finish()
    }
}
