//! Finds values inside a line, whatever a launcher has put before it.

use std::sync::LazyLock;
use std::time::SystemTime;

use regex_lite::Regex;

use super::quantity::Quantity;
use crate::logs::entry::{Entry, Fact};

/// Above any real value, and low enough that whole numbers are exact.
pub const LARGEST: f64 = 1e15;

/// The number after the first `key`. One of the characters of `ends` must follow it, or it may have lost digits to
/// the end of the file or to another process's output.
fn number(line: &str, key: &str, ends: &str) -> Option<f64> {
    let text = line.split_once(key)?.1.trim_start_matches([' ', '\'']);
    let belongs = |&(at, c): &(usize, char)| match c {
        ',' => text[at + 1..].bytes().take_while(u8::is_ascii_digit).count() == 3,
        _ => c.is_ascii_digit() || "+-.eE".contains(c),
    };
    let (length, end) = text.char_indices().find(|next| !belongs(next))?;
    let value = text[..length].replace(',', "").parse().ok()?;
    (ends.contains(end) && (0.0..LARGEST).contains(&value)).then_some(value)
}

/// A time, a rate or a size, which tells nothing unless it is above zero.
pub fn amount(line: &str, key: &str, ends: &str) -> Option<f64> {
    number(line, key, ends).filter(|&value| value > 1.0 / LARGEST)
}

pub fn count(line: &str, key: &str, ends: &str) -> Option<u64> {
    number(line, key, ends).filter(|value| value.fract() == 0.0).map(|value| value as u64)
}

/// The settings that `line` states, each of which follows its key.
pub fn stated<'a>(line: &'a str, keys: &'a [(&str, Fact)]) -> impl Iterator<Item = Entry> + 'a {
    keys.iter().filter_map(|&(key, fact)| {
        let value = line.split_once(key)?.1.trim_start_matches('.');
        Some(Entry::Stated(fact, count(value, "", ", ")?))
    })
}

/// The seconds of a stamp like `2026-03-02 09:00:22,000`, or glog's `I0302 09:00:22.000`. Only differences count.
pub fn clock(line: &str) -> Option<f64> {
    stamp(line).map(|stamp| stamp.value)
}

pub fn stamp(line: &str) -> Option<Quantity> {
    static STAMP: LazyLock<Regex> = LazyLock::new(|| {
        Regex::new(r"(?:(\d{4})-|I)(\d\d)-?(\d\d)[ T](\d\d:\d\d:\d\d(?:[.,]\d{1,9})?)").expect("a valid pattern")
    });
    let found = STAMP.captures(line)?;
    // glog has no year, and a leap year has every date.
    let year = found.get(1).map_or("2000", |year| year.as_str());
    let stamp = format!("{year}-{}-{} {}", &found[2], &found[3], found[4].replace(',', "."));
    let time = humantime::parse_rfc3339_weak(&stamp).ok()?;
    let decimals = found[4].len().saturating_sub("00:00:00.".len());
    let value = time.duration_since(SystemTime::UNIX_EPOCH).ok()?.as_secs_f64();
    Some(Quantity { value, tick: 0.1_f64.powi(decimals as i32) })
}
