//! Quantities as people read them.

use std::time::{Duration, SystemTime};

use crate::text::grouped;

/// `0.25 s`, `21 s`, `12 min 3 s`, `26 h 10 min`.
pub fn duration(seconds: f64) -> String {
    let whole = seconds.round() as u64;
    match whole {
        ..100 => format!("{} s", significant(seconds)),
        100..3600 => format!("{} min {} s", whole / 60, whole % 60),
        _ => format!("{} h {} min", grouped(whole / 3600), whole % 3600 / 60),
    }
}

/// Three significant digits, or all that stand before the point: `0.0125`, `1.5`, `8,192`.
pub fn significant(number: f64) -> String {
    if number >= 100.0 || number <= 0.0 {
        return grouped(number.round() as u128);
    }
    let decimals = (2.0 - number.log10().floor()).min(9.0) as usize;
    format!("{number:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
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
