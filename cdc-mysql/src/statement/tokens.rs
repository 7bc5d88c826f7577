//! Splits SQL into tokens. It accepts anything, since the server already has.

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Token<'a> {
    /// A keyword, a bare name or a number.
    Word(&'a str),
    /// What stands between any kind of quotes, unescaped.
    Quoted(String),
    Symbol(char),
}

impl Token<'_> {
    pub(super) fn is(&self, keyword: &str) -> bool {
        matches!(self, Self::Word(word) if word.eq_ignore_ascii_case(keyword))
    }
}

#[derive(Clone)]
pub(crate) struct Tokens<'a> {
    rest: &'a str,
    backslash_escapes: bool,
    in_versioned_comment: bool,
}

impl<'a> Tokens<'a> {
    pub(crate) fn new(sql: &'a str, backslash_escapes: bool) -> Self {
        Self { rest: sql, backslash_escapes, in_versioned_comment: false }
    }

    /// The server blanks the `!` of a versioned comment that it did not run, so the rest are code.
    fn skip_blanks(&mut self) {
        loop {
            let rest = self
                .rest
                .trim_start_matches(|blank: char| blank.is_ascii_whitespace() || blank == '\x0b');
            let past = |end: &str, skipped: usize| {
                rest[skipped..].split_once(end).map_or("", |(_, after)| after)
            };
            self.rest = match rest.as_bytes() {
                [b'/', b'*', b'!', ..] => {
                    self.in_versioned_comment = true;
                    past("!", 2).trim_start_matches(|digit: char| digit.is_ascii_digit())
                }
                [b'*', b'/', ..] if std::mem::take(&mut self.in_versioned_comment) => &rest[2..],
                [b'/', b'*', ..] => past("*/", 2),
                [b'#', ..] | [b'-', b'-', ..=b' ', ..] => past("\n", 1),
                _ => return self.rest = rest,
            };
        }
    }

    fn quoted(&mut self, quote: char) -> String {
        let (mut characters, mut text) = (self.rest.chars(), String::new());
        while let Some(character) = characters.next() {
            match character {
                _ if character == quote && !characters.as_str().starts_with(quote) => break,
                _ if character == quote => text.extend(characters.next()),
                '\\' if self.backslash_escapes && quote != '`' => {
                    text.extend(characters.next().map(unescaped))
                }
                _ => text.push(character),
            }
        }
        self.rest = characters.as_str();
        text
    }
}

fn unescaped(character: char) -> char {
    match character {
        '0' => '\0',
        'b' => '\x08',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'Z' => '\x1a',
        other => other,
    }
}

impl<'a> Iterator for Tokens<'a> {
    type Item = Token<'a>;

    fn next(&mut self) -> Option<Token<'a>> {
        self.skip_blanks();
        let in_word = |character: char| {
            character.is_ascii_alphanumeric() || !character.is_ascii() || "_$".contains(character)
        };
        let first = self.rest.chars().next()?;
        if in_word(first) {
            let (word, rest) = self.rest.split_at(
                self.rest.find(|character| !in_word(character)).unwrap_or(self.rest.len()),
            );
            self.rest = rest;
            return Some(Token::Word(word));
        }
        self.rest = &self.rest[1..];
        Some(if "'\"`".contains(first) {
            Token::Quoted(self.quoted(first))
        } else {
            Token::Symbol(first)
        })
    }
}
