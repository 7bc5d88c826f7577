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
