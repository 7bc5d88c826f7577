//! Dates and times that hold whatever a database can, which includes dates that no calendar has.

use std::{
    fmt,
    time::{SystemTime, UNIX_EPOCH},
};

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
const DAYS_PER_400_YEARS: i64 = 146_097;
/// From 0000-03-01. Years that start in March have their leap day last.
const DAYS_TO_UNIX_EPOCH: i64 = 719_468;

/// A year, month and day as the database stored them. `0000-00-00` and `2024-02-31` are possible.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Date {
    year: i32,
    month: u8,
    day: u8,
}

impl Date {
    /// Takes the parts as they are.
    #[inline]
    pub const fn new(year: i32, month: u8, day: u8) -> Self {
        Self { year, month, day }
    }

    /// The year as ISO 8601 counts it, in which 0 is 1 BC.
    #[inline]
    pub const fn year(self) -> i32 {
        self.year
    }

    /// The month, from 1, or 0 in a zero date.
    #[inline]
    pub const fn month(self) -> u8 {
        self.month
    }

    /// The day of the month, from 1, or 0 in a zero date.
    #[inline]
    pub const fn day(self) -> u8 {
        self.day
    }

    /// Days since 1970-01-01, or `None` if the Gregorian calendar has no such day.
    #[inline]
    pub fn unix_days(self) -> Option<i64> {
        let (year, month, day) = (i64::from(self.year), i64::from(self.month), i64::from(self.day));
        let last_day = match month {
            2 => 28 + i64::from(year % 4 == 0 && (year % 100 != 0 || year % 400 == 0)),
            4 | 6 | 9 | 11 => 30,
            1..=12 => 31,
            _ => return None,
        };
        let (year, month) = if month > 2 { (year, month - 3) } else { (year - 1, month + 9) };
        let leap_days = year.div_euclid(4) - year.div_euclid(100) + year.div_euclid(400);
        let days = year * 365 + leap_days + (153 * month + 2) / 5 + day - 1;
        (1..=last_day).contains(&day).then_some(days - DAYS_TO_UNIX_EPOCH)
    }

    fn from_unix_days(days: i64) -> Self {
        let days = days + DAYS_TO_UNIX_EPOCH;
        let (cycle, day) =
            (days.div_euclid(DAYS_PER_400_YEARS), days.rem_euclid(DAYS_PER_400_YEARS));
        let century = (day / 36_524).min(3);
        let day = day - century * 36_524;
        let (leap_cycle, day) = (day / 1461, day % 1461);
        let year = (day / 365).min(3);
        let day = day - year * 365;
        let year = cycle * 400 + century * 100 + leap_cycle * 4 + year;
        let month = (5 * day + 2) / 153;
        let day = day - (153 * month + 2) / 5 + 1;
        let (year, month) = if month < 10 { (year, month + 3) } else { (year + 1, month - 9) };
        Self::new(year as i32, month as u8, day as u8)
    }
}

/// A signed length of time, in microseconds. A time of day is the length since midnight.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Time(i64);

impl Time {
    /// A length of so many microseconds.
    #[inline]
    pub const fn from_micros(micros: i64) -> Self {
        Self(micros)
    }

    /// The length in microseconds.
    #[inline]
    pub const fn micros(self) -> i64 {
        self.0
    }
}

/// A date and a time of day, with no zone.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct DateTime {
    date: Date,
    time: Time,
}

impl DateTime {
    pub(crate) fn now() -> Self {
        let since_epoch = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        Self::from_unix_micros(since_epoch.as_micros() as i64)
    }

    /// Takes the parts as they are.
    #[inline]
    pub const fn new(date: Date, time: Time) -> Self {
        Self { date, time }
    }

    /// What a clock in UTC shows so many microseconds after 1970 began.
    #[inline]
    pub fn from_unix_micros(micros: i64) -> Self {
        let date = Date::from_unix_days(micros.div_euclid(MICROS_PER_DAY));
        Self::new(date, Time(micros.rem_euclid(MICROS_PER_DAY)))
    }

    /// The date.
    #[inline]
    pub const fn date(self) -> Date {
        self.date
    }

    /// The time since midnight.
    #[inline]
    pub const fn time(self) -> Time {
        self.time
    }

    /// Microseconds since 1970 began, reading this as UTC. It is `None` if the calendar has no such
    /// day, or the number overflows.
    #[inline]
    pub fn unix_micros(self) -> Option<i64> {
        self.date.unix_days()?.checked_mul(MICROS_PER_DAY)?.checked_add(self.time.0)
    }
}

/// Builds the text on the stack, because `write!` with padding would dominate a JSON encoder.
struct Digits {
    bytes: [u8; 48],
    length: usize,
}

impl Digits {
    fn new() -> Self {
        Self { bytes: [0; 48], length: 0 }
    }

    #[inline]
    fn symbol(&mut self, symbol: u8) -> &mut Self {
        self.bytes[self.length] = symbol;
        self.length += 1;
        self
    }

    #[inline]
    fn number(&mut self, mut number: u64, least_width: usize) -> &mut Self {
        let width = least_width.max(number.checked_ilog10().unwrap_or(0) as usize + 1);
        for digit in self.bytes[self.length..self.length + width].iter_mut().rev() {
            *digit = b'0' + (number % 10) as u8;
            number /= 10;
        }
        self.length += width;
        self
    }

    fn date(&mut self, date: Date) -> &mut Self {
        match date.year {
            ..0 => self.symbol(b'-'),
            10_000.. => self.symbol(b'+'),
            _ => self,
        };
        self.number(date.year.unsigned_abs().into(), 4).symbol(b'-');
        self.number(date.month.into(), 2).symbol(b'-').number(date.day.into(), 2)
    }

    fn time(&mut self, time: Time) -> &mut Self {
        if time.0 < 0 {
            self.symbol(b'-');
        }
        let micros = time.0.unsigned_abs();
        let (seconds, fraction) = (micros / 1_000_000, micros % 1_000_000);
        self.number(seconds / 3600, 2).symbol(b':').number(seconds / 60 % 60, 2);
        self.symbol(b':').number(seconds % 60, 2);
        match fraction {
            0 => self,
            _ if fraction % 1000 == 0 => self.symbol(b'.').number(fraction / 1000, 3),
            _ => self.symbol(b'.').number(fraction, 6),
        }
    }

    fn write(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(str::from_utf8(&self.bytes[..self.length]).map_err(|_| fmt::Error)?)
    }
}

/// ISO 8601, as in `2024-02-29`.
impl fmt::Display for Date {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Digits::new().date(*self).write(f)
    }
}

/// As in `12:34:56` or `-838:59:58.500`, with 0, 3 or 6 digits of fraction.
impl fmt::Display for Time {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Digits::new().time(*self).write(f)
    }
}

/// ISO 8601, as in `2024-02-29T12:34:56.789`, with 0, 3 or 6 digits of fraction.
impl fmt::Display for DateTime {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Digits::new().date(self.date).symbol(b'T').time(self.time).write(f)
    }
}
