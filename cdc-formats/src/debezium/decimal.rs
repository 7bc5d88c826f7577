//! Decimals as Kafka Connect has them: the digits without their point, as the shortest big-endian
//! two's complement, in base64.

use crate::json::Json;

/// `scale` is the column's. With none, each value carries its own.
#[inline]
pub(super) fn write<'a>(
    text: &str,
    scale: Option<i16>,
    out: &'a mut Vec<u8>,
) -> Option<&'a mut Vec<u8>> {
    match (text, scale) {
        // None of these is valid base64, as `Infinity` would be, so no reader takes it for a number.
        ("NaN" | "-Infinity", _) => Some(out.string(text)),
        ("Infinity", _) => Some(out.string("+Infinity")),
        (_, Some(0..)) | ("0", Some(_)) => unscaled(text, out),
        (_, Some(zeros)) => {
            unscaled(text.get(..text.len().checked_sub(zeros.unsigned_abs().into())?)?, out)
        }
        (_, None) => {
            let text = if text.contains('.') { text.trim_end_matches('0') } else { text };
            let scale = text.split_once('.').map_or(0, |(_, fraction)| fraction.len());
            Some(unscaled(text, out.raw("{\"scale\":").integer(scale).raw(",\"value\":"))?.raw("}"))
        }
    }
}

#[inline]
fn unscaled<'a>(text: &str, out: &'a mut Vec<u8>) -> Option<&'a mut Vec<u8>> {
    let (negative, text) = text.strip_prefix('-').map_or((false, text), |rest| (true, rest));
    let mut digits =
        text.bytes().filter(|byte| *byte != b'.').map(|byte| char::from(byte).to_digit(10));
    if text.len() <= 18 {
        let size = digits.try_fold(0i64, |number, digit| Some(number * 10 + i64::from(digit?)))?;
        return Some(out.base64(shortest(&(if negative { -size } else { size }).to_be_bytes())));
    }

    let mut bytes = vec![0u8; text.len() / 2 + 1];
    let mut multiply_and_add = |factor: u32, mut carry: u32, flip: u8| {
        for byte in bytes.iter_mut().rev() {
            carry += u32::from(*byte ^ flip) * factor;
            (*byte, carry) = (carry as u8, carry >> 8);
        }
    };
    for digit in digits {
        multiply_and_add(10, digit?, 0);
    }
    if negative {
        multiply_and_add(1, 1, 0xff);
    }
    Some(out.base64(shortest(&bytes)))
}

#[inline]
fn shortest(mut number: &[u8]) -> &[u8] {
    while let [0x00, 0x00..=0x7f, ..] | [0xff, 0x80..=0xff, ..] = number {
        number = &number[1..];
    }
    number
}

pub(super) fn is_special(text: &str) -> bool {
    text.ends_with(['N', 'y'])
}

/// More than Postgres allows.
const MOST_DIGITS: usize = 150_000;

/// The digits of a big-endian two's complement, with `scale` of them after the point.
pub(super) fn read(bytes: &[u8], scale: i16) -> Option<String> {
    const CHUNK: u64 = 1_000_000_000;
    let is_negative = *bytes.first().filter(|_| bytes.len() <= MOST_DIGITS / 2)? >= 0x80;
    // The size in base 10^9, lowest first. That of a negative number is its complement plus one.
    let mut chunks = vec![0u32];
    let mut multiply_and_add = |factor: u64, mut carry: u64| {
        for chunk in &mut chunks {
            carry += u64::from(*chunk) * factor;
            (*chunk, carry) = ((carry % CHUNK) as u32, carry / CHUNK);
        }
        chunks.extend((carry > 0).then_some(carry as u32));
    };
    bytes
        .iter()
        .for_each(|byte| multiply_and_add(256, if is_negative { !byte } else { *byte }.into()));
    multiply_and_add(1, is_negative.into());
    let mut digits = String::with_capacity(9 * chunks.len());
    for chunk in chunks.iter().rev() {
        digits.push_str(&itoa::Buffer::new().format(u64::from(*chunk) + CHUNK)[1..]);
    }
    Some(pointed(is_negative, &digits, scale.into()))
}

/// A number in JSON, or as Java prints one.
pub(super) fn without_exponent(number: &str) -> Option<String> {
    let Some((mantissa, exponent)) = number.split_once(['e', 'E']) else {
        return Some(number.into());
    };
    let size = mantissa.strip_prefix('-');
    let (whole, fraction) =
        size.unwrap_or(mantissa).split_once('.').unwrap_or((size.unwrap_or(mantissa), ""));
    let scale = i64::try_from(fraction.len()).ok()?
        - exponent.parse::<i64>().ok().filter(|it| it.unsigned_abs() <= 1000)?;
    let digits =
        Some([whole, fraction].concat()).filter(|it| it.bytes().all(|it| it.is_ascii_digit()))?;
    Some(pointed(size.is_some(), &digits, scale))
}

fn pointed(is_negative: bool, digits: &str, scale: i64) -> String {
    let (digits, places) = (digits.trim_start_matches('0'), scale.unsigned_abs() as usize);
    let mut text = String::from(if is_negative { "-" } else { "" });
    if scale <= 0 {
        text.push_str(digits);
        text.extend(std::iter::repeat_n('0', if digits.is_empty() { 1 } else { places }));
    } else {
        text.extend(std::iter::repeat_n('0', (places + 1).saturating_sub(digits.len())));
        text.push_str(digits);
        text.insert(text.len() - places, '.');
    }
    text
}
