//! Constants, kept as written for the server to evaluate.

use super::{Parser, canonical_charset, tokens::Token};

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Literal {
    /// A number, or digits in base 2 or 16. Nothing else is in it, so it is safe as SQL.
    Bare {
        sql: String,
        introducer: Option<String>,
    },
    Text {
        text: String,
        introducer: Option<String>,
    },
    /// Text that is no statement's, and so in no session's character set.
    Known(String),
}

impl Literal {
    pub(crate) fn number(number: u8) -> Self {
        Self::Bare { sql: number.to_string(), introducer: None }
    }
}

impl Parser<'_> {
    pub(crate) fn literal(&mut self) -> Option<Literal> {
        self.attempt(|ahead| {
            for (truth, number) in [("FALSE", 0), ("TRUE", 1)] {
                if ahead.accept(truth) {
                    return Some(Literal::number(number));
                }
            }
            let sign = if ahead.accept("-") { "-" } else { "" };
            ahead.accept("+");
            if let Some(number) = ahead.tokens.number() {
                return Some(Literal::Bare { sql: format!("{sign}{number}"), introducer: None });
            }
            ahead.accept("DATE|TIME|TIMESTAMP");
            let introducer = ahead.attempt(Self::introducer);
            if let Some(sql) = ahead.attempt(Self::digits) {
                return sign.is_empty().then_some(Literal::Bare { sql, introducer });
            }
            let text =
                std::iter::from_fn(|| ahead.attempt(Self::text)).reduce(|all, more| all + &more)?;
            sign.is_empty().then_some(Literal::Text { text, introducer })
        })
    }

    fn introducer(&mut self) -> Option<String> {
        match self.tokens.next()? {
            Token::Word("n" | "N") => Some("utf8mb3".into()),
            Token::Word(word) => word.strip_prefix('_').map(canonical_charset),
            _ => None,
        }
    }

    fn text(&mut self) -> Option<String> {
        let Token::Text(text) = self.tokens.next()? else { return None };
        Some(text.unescaped())
    }

    /// As in `x'ff'` or `0b01`.
    fn digits(&mut self) -> Option<String> {
        let Token::Word(word) = self.tokens.next()? else { return None };
        let is_digits = |digits: &str| digits.bytes().all(|digit| digit.is_ascii_hexdigit());
        match word {
            "x" | "X" | "b" | "B" => {
                self.text().filter(|it| is_digits(it)).map(|digits| format!("{word}'{digits}'"))
            }
            _ => {
                let digits = word.strip_prefix("0x").or(word.strip_prefix("0b"))?;
                is_digits(digits).then(|| word.into())
            }
        }
    }
}
