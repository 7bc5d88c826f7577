//! Decimals as scaled integers of up to 256 bits.

use std::iter::{repeat, repeat_n};

/// Appends `width` bytes, and returns whether they are exact. Otherwise they are the nearest.
pub(super) fn write(text: &str, digits: u8, scale: u8, width: usize, out: &mut Vec<u8>) -> bool {
    let (digits, scale) = (usize::from(digits), usize::from(scale));
    let magnitude = text.trim_start_matches('-');
    let (whole, fraction) = magnitude.split_once('.').unwrap_or((magnitude, ""));
    let (whole, fraction) = (whole.trim_start_matches('0').as_bytes(), fraction.as_bytes());
    let (kept, cut) = fraction.split_at(scale.min(fraction.len()));
    let is_number = whole.iter().chain(fraction).all(u8::is_ascii_digit);

    let mut all = [0; 4];
    let limbs = &mut all[..width.div_ceil(8)];
    let fits = is_number && whole.len() <= digits - scale;
    if fits {
        let scaled = || whole.iter().chain(kept).chain(repeat(&b'0')).take(whole.len() + scale);
        scaled().for_each(|digit| multiply_add(limbs, 10, digit - b'0'));
        if cut.first().is_some_and(|digit| *digit >= b'5') {
            let is_greatest = scaled().filter(|digit| **digit == b'9').count() == digits;
            multiply_add(limbs, 1, (!is_greatest).into());
        }
    } else if is_number || magnitude == "Infinity" {
        repeat_n(9, digits).for_each(|nine| multiply_add(limbs, 10, nine));
    }
    if magnitude.len() < text.len() {
        limbs.iter_mut().for_each(|limb| *limb = !*limb);
        multiply_add(limbs, 1, 1);
    }
    out.extend_from_slice(&all.map(u64::to_le_bytes).as_flattened()[..width]);
    fits && cut.iter().all(|digit| *digit == b'0')
}

#[inline]
fn multiply_add(limbs: &mut [u64], factor: u64, addend: u8) {
    limbs.iter_mut().fold(u64::from(addend), |mut carry, limb| {
        (*limb, carry) = limb.carrying_mul(factor, carry);
        carry
    });
}
