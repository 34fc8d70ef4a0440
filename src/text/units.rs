//! Quantities as people read and type them.

use std::time::{Duration, SystemTime};

use super::{grouped, trimmed};

/// `0.25 s`, `21 s`, `12 min 3 s`, `26 h 10 min`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        ..100 => format!("{} s", significant(seconds)),
        100..3600 => format!("{} min {} s", whole / 60, whole % 60),
        _ => format!("{} h {} min", grouped(whole / 3600), whole % 3600 / 60),
    }
}

/// A time that may be far below a second: `7.5 µs`, `42.1 ms`, `1.5 s`.
pub fn brief(seconds: f64) -> String {
    match seconds {
        ..1e-9 => "0 ms".into(),
        ..0.000_999_5 => format!("{} µs", significant(seconds * 1e6)),
        ..0.999_5 => format!("{} ms", significant(seconds * 1e3)),
        _ => duration(seconds),
    }
}

/// Three significant digits, or all that stand before the point: `0.0125`, `1.5`, `8,192`.
pub fn significant(number: f64) -> String {
    with_digits(number, 3, 9)
}

/// One digit more, so that a reader's own division of such numbers gives a figure's three.
pub fn precise(number: f64) -> String {
    with_digits(number, 4, 12)
}

fn with_digits(number: f64, digits: u8, most_decimals: usize) -> String {
    let decimals = f64::from(digits - 1) - number.log10().floor();
    if number <= 0.0 || decimals < 1.0 {
        return grouped(number.round() as u128);
    }
    trimmed(number, decimals.min(most_decimals as f64) as usize)
}

pub fn memory(bytes: f64) -> String {
    format!("{} GiB", significant(bytes / f64::from(1 << 30)))
}

pub fn counted(count: u64, noun: &str) -> String {
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

/// `2026-03-01 14:05:09 UTC`, for a time that has a date.
pub fn date(time: f64) -> Option<String> {
    const YEAR_9999: f64 = 253_370_764_800.0;
    let time = SystemTime::UNIX_EPOCH + Duration::try_from_secs_f64(time).ok().filter(|_| time < YEAR_9999)?;
    Some(humantime::format_rfc3339_seconds(time).to_string().replace('T', " ").replace('Z', " UTC"))
}

/// `40%` or `0.4`.
pub fn parse_share(text: &str) -> Result<f64, String> {
    let share = match text.strip_suffix('%') {
        Some(percent) => percent.trim().parse::<f64>().map(|percent| percent / 100.0),
        None => text.parse(),
    };
    share
        .ok()
        .filter(|share| *share > 0.0 && *share <= 1.0)
        .ok_or_else(|| "expected a share, such as 40% or 0.4".into())
}
