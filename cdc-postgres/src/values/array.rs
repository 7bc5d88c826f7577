//! Arrays, as in `[0:1][1:2]={{a,"b c"},{NULL,"\""}}`.

use std::borrow::Cow;

use cdc_core::{RowWriter, Value};

use super::{ColumnKind, Scratch, ValueMismatch};

const MOST_DIMENSIONS: usize = 6;

pub(super) fn push(
    text: &str,
    element: &ColumnKind,
    delimiter: char,
    row: &mut RowWriter<'_>,
    scratch: &mut Scratch,
) -> Result<(), ValueMismatch> {
    let (bounds, rest) = lower_bounds(text).ok_or(ValueMismatch::Malformed)?;
    let mut parser = Parser { rest, element, delimiter, scratch };
    parser.dimension(&bounds, row)?;
    if parser.rest.is_empty() { Ok(()) } else { Err(ValueMismatch::Malformed) }
}

/// The text of an array's one element, unless that is NULL.
pub(crate) fn only_element(array: &str) -> Option<String> {
    let (text, _) = element(array.strip_prefix('{')?, '}')?;
    text.map(String::from)
}

/// They are written only if one is not 1.
fn lower_bounds(mut text: &str) -> Option<([i32; MOST_DIMENSIONS], &str)> {
    let mut bounds = [1; MOST_DIMENSIONS];
    for bound in &mut bounds {
        let Some(rest) = text.strip_prefix('[') else { break };
        let range;
        (range, text) = rest.split_once(']')?;
        *bound = range.split_once(':')?.0.parse().ok()?;
    }
    Some((bounds, text.strip_prefix('=').unwrap_or(text)))
}

/// Splits off the element that `text` starts with, which is `None` for NULL.
fn element(text: &str, delimiter: char) -> Option<(Option<Cow<'_, str>>, &str)> {
    let Some(mut rest) = text.strip_prefix('"') else {
        let (bare, rest) = text.split_at(text.find([delimiter, '}'])?);
        return Some(((bare != "NULL").then_some(bare.into()), rest));
    };
    let mut unescaped = Cow::Borrowed("");
    loop {
        let (plain, special) = rest.split_at(rest.find(['"', '\\'])?);
        unescaped += plain;
        let mut characters = special.chars();
        if characters.next() == Some('"') {
            return Some((Some(unescaped), characters.as_str()));
        }
        unescaped.to_mut().push(characters.next()?);
        rest = characters.as_str();
    }
}

struct Parser<'a> {
    rest: &'a str,
    element: &'a ColumnKind,
    delimiter: char,
    scratch: &'a mut Scratch,
}

impl Parser<'_> {
    fn dimension(&mut self, bounds: &[i32], row: &mut RowWriter<'_>) -> Result<(), ValueMismatch> {
        let (Some((bound, inner_bounds)), true) = (bounds.split_first(), self.skip('{')) else {
            return Err(ValueMismatch::Malformed);
        };
        row.array(*bound, |row| {
            let mut is_first = true;
            while !self.skip('}') {
                if !std::mem::take(&mut is_first) && !self.skip(self.delimiter) {
                    return Err(ValueMismatch::Malformed);
                }
                if self.rest.starts_with('{') {
                    self.dimension(inner_bounds, row)?;
                    continue;
                }
                let text;
                (text, self.rest) =
                    element(self.rest, self.delimiter).ok_or(ValueMismatch::Malformed)?;
                match text {
                    Some(text) => self.element.push(&text, row, self.scratch)?,
                    None => row.push(Value::Null),
                }
            }
            Ok(())
        })
    }

    fn skip(&mut self, expected: char) -> bool {
        self.rest.strip_prefix(expected).map(|rest| self.rest = rest).is_some()
    }
}
