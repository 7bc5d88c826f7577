//! Dates and times in `DateStyle = ISO`, as in `0044-03-15 12:00:00.5+00 BC`.

use cdc_core::{Date, DateTime, Time};

#[inline]
pub(crate) fn date(text: &str) -> Option<Date> {
    let (text, is_bc) = era(text);
    day(text, is_bc)
}

#[inline(always)]
pub(crate) fn date_time(text: &str, has_zone: bool) -> Option<DateTime> {
    let (text, is_bc) = era(text);
    let text = if has_zone { text.strip_suffix("+00")? } else { text };
    let space = text.bytes().position(|byte| byte == b' ')?;
    Some(DateTime::new(day(&text[..space], is_bc)?, time(&text[space + 1..])?))
}

#[inline]
pub(super) fn time(text: &str) -> Option<Time> {
    let (whole, fraction) = text.as_bytes().split_first_chunk()?;
    let [h1, h2, b':', m1, m2, b':', s1, s2] = *whole else { return None };
    let seconds = (number(&[h1, h2])? * 60 + number(&[m1, m2])?) * 60 + number(&[s1, s2])?;
    let micros = match fraction {
        [] => 0,
        [b'.', digits @ ..] => number(digits)? * 10i32.pow(6u32.checked_sub(digits.len() as u32)?),
        _ => return None,
    };
    Some(Time::from_micros(i64::from(seconds) * 1_000_000 + i64::from(micros)))
}

#[inline]
fn era(text: &str) -> (&str, bool) {
    text.strip_suffix(" BC").map_or((text, false), |text| (text, true))
}

#[inline]
fn day(text: &str, is_bc: bool) -> Option<Date> {
    let (year, &[b'-', m1, m2, b'-', d1, d2]) = text.as_bytes().split_last_chunk()? else {
        return None;
    };
    let year = if is_bc { 1 - number(year)? } else { number(year)? };
    Some(Date::new(year, number(&[m1, m2])? as u8, number(&[d1, d2])? as u8))
}

#[inline(always)]
fn number(digits: &[u8]) -> Option<i32> {
    let is_number = (1..=9).contains(&digits.len()) && digits.iter().all(u8::is_ascii_digit);
    is_number.then(|| digits.iter().fold(0, |sum, digit| sum * 10 + i32::from(digit - b'0')))
}
