//! The functions that take values alone, and reading the parts of a JSON document.

use std::collections::HashMap;

use cdc_core::{Error, Result};
use serde_json::value::RawValue;

use super::kind::Kind;
use crate::operand::{Operand, parse_json};

type Implementation = for<'a> fn(&[Operand<'a>]) -> Option<Operand<'a>>;

pub(super) struct Function {
    pub(super) name: &'static str,
    /// What each argument can be. What stands before the dot is the first.
    pub(super) takes: &'static [&'static [Kind]],
    pub(super) gives: Kind,
    /// It gives none for an argument that is of no use.
    run: Implementation,
}

const TEXT: &[Kind] = &[Kind::Text];
const NUMERIC: &[Kind] = &[Kind::Number, Kind::Text];

pub(super) static FUNCTIONS: [Function; 10] = [
    Function {
        name: "contains",
        takes: &[TEXT, TEXT],
        gives: Kind::Bool,
        run: |it| test(it, |a, b| a.contains(b)),
    },
    Function {
        name: "startsWith",
        takes: &[TEXT, TEXT],
        gives: Kind::Bool,
        run: |it| test(it, |a, b| a.starts_with(b)),
    },
    Function {
        name: "endsWith",
        takes: &[TEXT, TEXT],
        gives: Kind::Bool,
        run: |it| test(it, |a, b| a.ends_with(b)),
    },
    Function {
        name: "lowerAscii",
        takes: &[TEXT],
        gives: Kind::Text,
        run: |it| Some(Operand::Text(text(&it[0])?.to_ascii_lowercase().into())),
    },
    Function {
        name: "upperAscii",
        takes: &[TEXT],
        gives: Kind::Text,
        run: |it| Some(Operand::Text(text(&it[0])?.to_ascii_uppercase().into())),
    },
    Function {
        name: "size",
        takes: &[&[Kind::Text, Kind::Bytes, Kind::List]],
        gives: Kind::Number,
        run: size,
    },
    Function { name: "decimal", takes: &[NUMERIC], gives: Kind::Number, run: decimal },
    Function {
        name: "double",
        takes: &[NUMERIC],
        gives: Kind::Number,
        run: |it| decimal(it)?.float().map(Operand::Float),
    },
    Function { name: "int", takes: &[NUMERIC], gives: Kind::Number, run: int },
    Function {
        name: "string",
        takes: &[&[Kind::Number, Kind::Text, Kind::Bool]],
        gives: Kind::Text,
        run: string,
    },
];

impl Function {
    /// With NULL it gives NULL.
    pub(super) fn call<'a>(&self, arguments: &[Operand<'a>]) -> Result<Operand<'a>> {
        if arguments.iter().any(|it| matches!(it, Operand::Null)) {
            return Ok(Operand::Null);
        }
        (self.run)(arguments).ok_or_else(|| {
            let kinds: Vec<_> = arguments.iter().map(Operand::kind).collect();
            Error::fatal(format!(
                "{} cannot use what it was given: {}",
                self.name,
                kinds.join(" and ")
            ))
        })
    }
}

fn text<'a>(operand: &'a Operand<'_>) -> Option<&'a str> {
    if let Operand::Text(text) = operand { Some(text) } else { None }
}

fn test<'a>(arguments: &[Operand<'a>], holds: fn(&str, &str) -> bool) -> Option<Operand<'a>> {
    Some(Operand::Bool(holds(text(&arguments[0])?, text(&arguments[1])?)))
}

fn size<'a>(arguments: &[Operand<'a>]) -> Option<Operand<'a>> {
    let size = match &arguments[0] {
        Operand::Text(text) => text.chars().count(),
        Operand::Bytes(bytes) => bytes.len(),
        Operand::List(elements) => elements.len(),
        Operand::Object(object) => members(object).ok()?.len(),
        _ => return None,
    };
    Some(Operand::Int(size as i128))
}

fn string<'a>(arguments: &[Operand<'a>]) -> Option<Operand<'a>> {
    Some(Operand::Text(match &arguments[0] {
        Operand::Text(text) | Operand::Decimal(text) => text.clone(),
        Operand::Int(number) => number.to_string().into(),
        Operand::Float(number) => number.to_string().into(),
        Operand::Bool(truth) => truth.to_string().into(),
        _ => return None,
    }))
}

fn decimal<'a>(arguments: &[Operand<'a>]) -> Option<Operand<'a>> {
    let Operand::Text(digits) = string(arguments)? else { return None };
    Operand::number(digits).ok()
}

fn int<'a>(arguments: &[Operand<'a>]) -> Option<Operand<'a>> {
    let Operand::Decimal(digits) = decimal(arguments)? else { return None };
    digits.split('.').next()?.parse().ok().map(Operand::Int)
}

fn members(object: &str) -> Result<HashMap<String, &RawValue>> {
    parse_json(object)
}

/// A part that is not there is NULL, since documents in one column differ.
pub(super) fn part<'a>(whole: Operand<'a>, key: &Operand<'_>) -> Result<Operand<'a>> {
    let part = match (whole, key) {
        (Operand::Object(object), Operand::Text(name)) => {
            members(object)?.get(&**name).map(|it| Operand::json(it.get())).transpose()?
        }
        (Operand::List(elements), Operand::Int(index)) => {
            usize::try_from(*index).ok().and_then(|index| elements.into_iter().nth(index))
        }
        _ => None,
    };
    Ok(part.unwrap_or(Operand::Null))
}
