//! Splits SQL into tokens. It accepts anything, since the server already has.

use super::{Dialect, mode};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Token<'a> {
    /// A keyword, a bare name or digits.
    Word(&'a str),
    Name(Quoted<'a>),
    Text(Quoted<'a>),
    Symbol(char),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Quoted<'a> {
    inside: &'a str,
    quote: char,
    has_escapes: bool,
}

impl Quoted<'_> {
    pub(super) fn unescaped(self) -> String {
        let (mut characters, mut text) = (self.inside.chars(), String::new());
        while let Some(character) = characters.next() {
            match character {
                '\\' if self.has_escapes => match characters.next() {
                    Some('0') => text.push('\0'),
                    Some('b') => text.push('\x08'),
                    Some('n') => text.push('\n'),
                    Some('r') => text.push('\r'),
                    Some('t') => text.push('\t'),
                    Some('Z') => text.push('\x1a'),
                    Some(wildcard @ ('%' | '_')) => text.extend(['\\', wildcard]),
                    other => text.extend(other),
                },
                _ if character == self.quote => text.extend(characters.next()),
                _ => text.push(character),
            }
        }
        text
    }
}

#[derive(Clone, Copy)]
pub(super) struct Tokens<'a> {
    rest: &'a str,
    pub(super) dialect: Dialect,
    in_versioned_comment: bool,
}

fn in_word(character: char) -> bool {
    character.is_ascii_alphanumeric() || !character.is_ascii() || "_$".contains(character)
}

fn past_digits(text: &str) -> &str {
    text.trim_start_matches(|digit: char| digit.is_ascii_digit())
}

impl<'a> Tokens<'a> {
    pub(super) fn new(sql: &'a str, dialect: Dialect) -> Self {
        Self { rest: sql, dialect, in_versioned_comment: false }
    }

    pub(super) fn rest(&self) -> &'a str {
        self.rest
    }

    /// Only the parser knows whether `1.e5` is a number or a table.
    pub(super) fn number(&mut self) -> Option<&'a str> {
        self.skip_blanks();
        let whole = past_digits(self.rest);
        let mut rest = whole.strip_prefix('.').map_or(whole, past_digits);
        if !self.rest[..self.rest.len() - rest.len()].contains(|it: char| it.is_ascii_digit()) {
            return None;
        }
        if let Some(exponent) = rest.strip_prefix(['e', 'E']) {
            let digits = exponent.strip_prefix(['+', '-']).unwrap_or(exponent);
            rest = Some(past_digits(digits)).filter(|it| it.len() < digits.len()).unwrap_or(rest);
        }
        if rest.len() == whole.len() && rest.starts_with(in_word) {
            return None;
        }
        Some(self.take(self.rest.len() - rest.len()))
    }

    fn take(&mut self, length: usize) -> &'a str {
        let taken;
        (taken, self.rest) = self.rest.split_at(length);
        taken
    }

    /// The server blanks the `!` of a versioned comment that it did not run, so the rest are code.
    fn skip_blanks(&mut self) {
        loop {
            let rest = self.rest.trim_start_matches([' ', '\t', '\n', '\x0b', '\x0c', '\r']);
            let past = |end: &str, skipped: usize| {
                rest[skipped..].split_once(end).map_or("", |(_, after)| after)
            };
            self.rest = match rest.as_bytes() {
                [b'/', b'*', b'!', ..] => self.enter_comment(&rest[3..]),
                [b'/', b'*', b'M', b'!', ..] if self.dialect.is_mariadb => {
                    self.enter_comment(&rest[4..])
                }
                [b'*', b'/', ..] if std::mem::take(&mut self.in_versioned_comment) => &rest[2..],
                [b'/', b'*', ..] => past("*/", 2),
                [b'#', ..] | [b'-', b'-'] | [b'-', b'-', ..=b' ', ..] => past("\n", 1),
                _ => return self.rest = rest,
            };
        }
    }

    fn enter_comment(&mut self, inside: &'a str) -> &'a str {
        self.in_versioned_comment = true;
        match inside.len() - past_digits(inside).len() {
            ..5 => inside,
            digits => &inside[digits.min(6)..],
        }
    }

    fn quoted(&mut self, quote: char, has_escapes: bool) -> Quoted<'a> {
        let (bytes, mut end) = (self.rest.as_bytes(), 0);
        while let Some(byte) = bytes.get(end) {
            end += match *byte {
                b'\\' if has_escapes => 2,
                _ if *byte != quote as u8 => 1,
                _ if bytes.get(end + 1) == Some(byte) => 2,
                _ => break,
            };
        }
        let inside = self.take(end.min(bytes.len()));
        self.rest = self.rest.get(1..).unwrap_or_default();
        Quoted { inside, quote, has_escapes }
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_blanks();
        let first = self.rest.chars().next()?;
        if in_word(first) {
            let end = self.rest.find(|character| !in_word(character));
            return Some(Token::Word(self.take(end.unwrap_or(self.rest.len()))));
        }
        self.take(1);
        Some(match first {
            '`' => Token::Name(self.quoted(first, false)),
            '"' if self.dialect.has(mode::ANSI_QUOTES) => Token::Name(self.quoted(first, false)),
            '"' | '\'' => {
                Token::Text(self.quoted(first, !self.dialect.has(mode::NO_BACKSLASH_ESCAPES)))
            }
            _ => Token::Symbol(first),
        })
    }
}
