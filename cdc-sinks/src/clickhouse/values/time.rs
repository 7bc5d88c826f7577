//! Dates and times as counts since 1970. Each comes with whether it is exact, or only the nearest.

use std::fmt;

use cdc_core::{Date, DateTime, Error, Result, Time, Value};
use jiff::{
    civil,
    tz::{AmbiguousOffset, TimeZone, TimeZoneDatabase},
};

const MICROS_PER_SECOND: i64 = 1_000_000;
const MICROS_PER_DAY: i64 = 86_400 * MICROS_PER_SECOND;
/// From 0000-01-01 to 9999-12-31. ClickHouse stores more, but shows it as one of these.
const DAYS: (i64, i64) = (-719_528, 2_932_896);
const MICROS: (i64, i64) = (DAYS.0 * MICROS_PER_DAY, (DAYS.1 + 1) * MICROS_PER_DAY - 1);
/// To 999:59:59.999999.
pub(super) const LONGEST_TIME: i64 = 3_600_000 * MICROS_PER_SECOND - 1;

/// The years whose dates a server shows as they are.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Years {
    All,
    /// From 1900 to 2299, on the clocks of the column's zone.
    Near,
}

impl Years {
    pub(super) fn days(self) -> (i64, i64) {
        if self == Self::All { DAYS } else { (-25_567, 120_529) }
    }

    /// The first instant and the last.
    pub(super) fn micros(self, zone: &Zone) -> (i64, i64) {
        let (first, last) = self.days();
        let instant = |shown| zone.instant(shown).map_or(shown, |(instant, _)| instant);
        (instant(first * MICROS_PER_DAY), instant((last + 1) * MICROS_PER_DAY - 1))
    }

    #[inline]
    pub(super) fn limit(self, micros: (i64, bool), zone: &Zone) -> (i64, bool) {
        let (first, last) = self.days();
        // No zone is a day from UTC.
        let is_inside = ((first + 1) * MICROS_PER_DAY..last * MICROS_PER_DAY).contains(&micros.0);
        if self == Self::All || is_inside { micros } else { clamp(micros, self.micros(zone)) }
    }
}

/// A time zone. Its rules are built in, so that the host's do not matter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Zone(TimeZone);

impl Zone {
    pub(crate) const UTC: Self = Self(TimeZone::UTC);

    pub(crate) fn named(name: &str) -> Result<Self> {
        let zone = TimeZoneDatabase::bundled().get(name.trim()).ok();
        zone.filter(|zone| zone.iana_name().is_some()).map(Self).ok_or_else(|| {
            Error::fatal(format!("there is no time zone {name:.100}"))
                .with_hint("give its IANA name, as in Asia/Shanghai or UTC")
        })
    }

    /// In seconds east of UTC, at so many seconds since 1970.
    pub(crate) fn offset_at(&self, instant: i64) -> Option<i32> {
        Some(self.0.to_offset(jiff::Timestamp::from_second(instant).ok()?).seconds())
    }

    /// The instant at which its clocks first show this. They never do in a daylight-saving gap.
    pub(super) fn instant(&self, shown: i64) -> Option<(i64, bool)> {
        if self.0 == TimeZone::UTC {
            return Some((shown, true));
        }
        let since_1970 = jiff::SignedDuration::from_micros(shown);
        let clock = civil::date(1970, 1, 1).at(0, 0, 0, 0).checked_add(since_1970).ok()?;
        let (offset, is_exact) = match self.0.to_ambiguous_timestamp(clock).offset() {
            AmbiguousOffset::Unambiguous { offset } => (offset, true),
            AmbiguousOffset::Fold { before, .. } => (before, true),
            AmbiguousOffset::Gap { before, .. } => (before, false),
        };
        Some((shown - i64::from(offset.seconds()) * MICROS_PER_SECOND, is_exact))
    }
}

impl fmt::Display for Zone {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0.iana_name().unwrap_or("UTC"))
    }
}

#[inline]
pub(super) fn clamp((count, is_exact): (i64, bool), (least, most): (i64, i64)) -> (i64, bool) {
    (count.clamp(least, most), is_exact && (least..=most).contains(&count))
}

#[inline]
fn days_of(date: Date) -> (i64, bool) {
    let nearest = || {
        let month = date.month().clamp(1, 12);
        let days = (1..=date.day().max(1)).rev();
        days.filter_map(|day| Date::new(date.year(), month, day).unix_days()).next().unwrap_or(0)
    };
    date.unix_days().map_or_else(|| (nearest(), false), |days| (days, true))
}

pub(super) fn days(value: Value<'_>) -> Option<(i64, bool)> {
    match value {
        Value::Date(date) => Some(days_of(date)),
        Value::Infinity => Some((i64::MAX, false)),
        Value::NegativeInfinity => Some((i64::MIN, false)),
        _ => None,
    }
}

/// A wall clock's digits are taken to be in `zone`, so that a column in that zone shows them.
#[inline]
pub(super) fn micros(value: Value<'_>, zone: &Zone) -> Option<(i64, bool)> {
    let as_utc = |at: DateTime| {
        let (days, is_exact) = days_of(at.date());
        let micros = days.saturating_mul(MICROS_PER_DAY).saturating_add(at.time().micros());
        clamp((micros, is_exact), MICROS)
    };
    let shown = |at| {
        let (shown, is_exact) = as_utc(at);
        zone.instant(shown).map(|(instant, exists)| (instant, is_exact && exists))
    };
    match value {
        Value::DateTime(at) => shown(at),
        Value::Date(date) => shown(DateTime::new(date, Time::from_micros(0))),
        Value::Timestamp(at) => Some(as_utc(at)),
        Value::Infinity => Some((MICROS.1, false)),
        Value::NegativeInfinity => Some((MICROS.0, false)),
        _ => None,
    }
}

/// From microseconds to units of so many digits of fraction.
#[inline]
pub(super) fn ticks((micros, is_exact): (i64, bool), digits: u8) -> (i64, bool) {
    let factor = 10i64.pow(digits.abs_diff(6).into());
    match digits {
        6 => (micros, is_exact),
        ..6 => (micros.div_euclid(factor), is_exact && micros % factor == 0),
        _ => (micros.saturating_mul(factor), is_exact && micros.checked_mul(factor).is_some()),
    }
}
