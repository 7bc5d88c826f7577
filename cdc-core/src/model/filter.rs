use std::{fmt, str::FromStr};

use regex::{Regex, RegexBuilder};

use crate::error::{Error, Result};

/// A glob or a regular expression over table names. Case matters, unless it does not to
/// the server.
///
/// - A glob is `namespace.table`, where `*` stands for any text and `?` for one character. A
///   backslash makes the next character plain, as in `shop.v1\.2`. `*` alone is every table.
/// - A regular expression stands between slashes and must match all of `namespace.table`, as in
///   `/shop_\d+\.orders/`.
#[derive(Clone, Debug)]
pub struct TablePattern {
    text: String,
    matcher: Matcher,
}

#[derive(Clone, Debug)]
enum Matcher {
    Glob { namespace: Glob, table: Glob },
    Regex(Regex),
}

#[derive(Clone, Debug)]
enum Glob {
    Any,
    Exact(String),
    /// In lower case.
    Caseless(String),
    Wild(Regex),
}

impl Glob {
    /// Takes each character with whether a backslash preceded it.
    fn new(characters: &[(char, bool)], ignores_case: bool) -> Result<Self> {
        if characters == [('*', false)] {
            return Ok(Self::Any);
        }
        if !characters.iter().any(|character| matches!(character, ('*' | '?', false))) {
            let name: String = characters.iter().map(|(character, _)| character).collect();
            return Ok(if ignores_case {
                Self::Caseless(name.to_lowercase())
            } else {
                Self::Exact(name)
            });
        }
        let expression = characters.iter().map(|character| match character {
            ('*', false) => ".*".into(),
            ('?', false) => ".".into(),
            (plain, _) => regex::escape(&plain.to_string()),
        });
        anchored(&expression.collect::<String>(), ignores_case).map(Self::Wild)
    }

    fn matches(&self, name: &str) -> bool {
        match self {
            Self::Any => true,
            Self::Exact(exact) => exact == name,
            Self::Caseless(lower) => *lower == name.to_lowercase(),
            Self::Wild(regex) => regex.is_match(name),
        }
    }

    fn exact(&self) -> Option<&str> {
        match self {
            Self::Exact(exact) | Self::Caseless(exact) => Some(exact),
            Self::Any | Self::Wild(_) => None,
        }
    }
}

fn anchored(expression: &str, ignores_case: bool) -> Result<Regex> {
    let mut builder = RegexBuilder::new(&format!("^(?s:{expression})$"));
    builder.case_insensitive(ignores_case).build().map_err(Error::fatal)
}

fn parse_regex(expression: &str, ignores_case: bool) -> Result<Matcher> {
    // Alone first, so that a stray parenthesis cannot close the group around it.
    Regex::new(expression).map_err(Error::fatal)?;
    anchored(expression, ignores_case).map(Matcher::Regex)
}

fn parse_glob(text: &str, ignores_case: bool) -> Result<Matcher> {
    let mut characters = Vec::new();
    let mut rest = text.chars();
    while let Some(character) = rest.next() {
        characters.push(match character {
            '\\' => (rest.next().ok_or_else(|| Error::fatal("it ends in a backslash"))?, true),
            ',' => {
                return Err(Error::fatal("it has a comma")
                    .with_hint("give each pattern as an item of its own"));
            }
            '`' | '"' | '%' | '|' | '(' | '[' | '{' | '^' | '+' => {
                return Err(Error::fatal(format!("{character} means nothing in a glob"))
                    .with_hint(
                        "write names unquoted with * and ?, put a regular expression between \
                         slashes, or put a backslash before a character that is part of the name",
                    ));
            }
            _ => (character, false),
        });
    }
    match characters.split(|character| *character == ('.', false)).collect::<Vec<_>>()[..] {
        [namespace, table] if !namespace.is_empty() && !table.is_empty() => {
            // `shop\..*` is how Debezium and Canal spell `shop.*`. As a glob it would match nothing.
            if namespace.ends_with(&[('.', true)]) {
                return Err(Error::fatal("it looks like a regular expression")
                    .with_hint(format!("put it between slashes: /{text}/")));
            }
            Ok(Matcher::Glob {
                namespace: Glob::new(namespace, ignores_case)?,
                table: Glob::new(table, ignores_case)?,
            })
        }
        _ => Err(Error::fatal("it is not of the form database.table or schema.table")
            .with_hint("write shop.orders, shop.* or a regular expression between slashes")),
    }
}

impl FromStr for TablePattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text, false)
    }
}

impl TablePattern {
    /// Whether it has no wildcard.
    pub(crate) fn is_exact(&self) -> bool {
        matches!(self.exact_parts(), (Some(_), Some(_)))
    }

    fn parse(text: &str, ignores_case: bool) -> Result<Self> {
        let text = text.trim();
        let matcher = match text.strip_prefix('/').and_then(|rest| rest.strip_suffix('/')) {
            Some(expression) => parse_regex(expression, ignores_case),
            None => parse_glob(if text == "*" { "*.*" } else { text }, ignores_case),
        };
        let matcher =
            matcher.map_err(|error| error.context(format_args!("table pattern '{text}'")))?;
        Ok(Self { text: text.into(), matcher })
    }

    /// Whether the pattern covers this table.
    pub fn matches(&self, namespace: &str, table: &str) -> bool {
        match &self.matcher {
            Matcher::Glob { namespace: left, table: right } => {
                left.matches(namespace) && right.matches(table)
            }
            Matcher::Regex(regex) => regex.is_match(&format!("{namespace}.{table}")),
        }
    }

    /// The namespace and the table name, each if the pattern spells it out with no wildcard.
    pub fn exact_parts(&self) -> (Option<&str>, Option<&str>) {
        match &self.matcher {
            Matcher::Glob { namespace, table } => (namespace.exact(), table.exact()),
            Matcher::Regex(_) => (None, None),
        }
    }
}

impl fmt::Display for TablePattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.text)
    }
}

/// The tables that match an included [`TablePattern`] and no excluded one.
#[derive(Clone, Debug)]
pub struct TableFilter {
    include: Vec<TablePattern>,
    exclude: Vec<TablePattern>,
    also: Vec<TablePattern>,
    ignores_case: bool,
    is_outside_wildcards: fn(&str) -> bool,
}

impl TableFilter {
    /// Parses both lists.
    pub fn new<S: AsRef<str>>(include: &[S], exclude: &[S]) -> Result<Self> {
        Self::parse(include, exclude, false)
    }

    /// The same, for a server that ignores the case of names.
    pub fn ignoring_case<S: AsRef<str>>(include: &[S], exclude: &[S]) -> Result<Self> {
        Self::parse(include, exclude, true)
    }

    fn parse<S: AsRef<str>>(include: &[S], exclude: &[S], ignores_case: bool) -> Result<Self> {
        let parse = |texts: &[S]| {
            texts
                .iter()
                .map(|text| TablePattern::parse(text.as_ref(), ignores_case))
                .collect::<Result<_>>()
        };
        Ok(Self {
            include: parse(include)?,
            exclude: parse(exclude)?,
            also: Vec::new(),
            ignores_case,
            is_outside_wildcards: |_| false,
        })
    }

    /// Lets a table whose name meets this test pass only by a pattern that spells that name out.
    #[must_use]
    pub fn outside_wildcards(self, test: fn(&str) -> bool) -> Self {
        Self { is_outside_wildcards: test, ..self }
    }

    /// Lets these tables pass too, by namespace and name, whatever the patterns say.
    #[must_use]
    pub fn with_tables(mut self, tables: &[(String, String)]) -> Self {
        let exact = |name: &String| match self.ignores_case {
            true => Glob::Caseless(name.to_lowercase()),
            false => Glob::Exact(name.clone()),
        };
        self.also.extend(tables.iter().map(|(namespace, table)| TablePattern {
            text: format!("{namespace}.{table}"),
            matcher: Matcher::Glob { namespace: exact(namespace), table: exact(table) },
        }));
        self
    }

    /// Whether the table passes.
    pub fn matches(&self, namespace: &str, table: &str) -> bool {
        self.lists(namespace, table) || self.also.iter().any(|it| it.matches(namespace, table))
    }

    /// Whether it would without [`with_tables`](Self::with_tables).
    pub fn lists(&self, namespace: &str, table: &str) -> bool {
        let covers = |pattern: &TablePattern| pattern.matches(namespace, table);
        let admits = |pattern: &TablePattern| {
            covers(pattern)
                && (pattern.exact_parts().1.is_some() || !(self.is_outside_wildcards)(table))
        };
        self.include.iter().any(admits) && !self.exclude.iter().any(covers)
    }

    /// The patterns that let tables in.
    pub fn included(&self) -> &[TablePattern] {
        &self.include
    }
}
