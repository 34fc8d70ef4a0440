//! A number as a log prints it, with how finely it does so.

use super::fields::LARGEST;

const SUFFIXES: [(char, f64); 6] = [('k', 1e3), ('K', 1e3), ('M', 1e6), ('B', 1e9), ('G', 1e9), ('T', 1e12)];
const UNITS: [(&str, f64); 8] = [
    (" days", 86_400.0),
    (" day", 86_400.0),
    ("d", 86_400.0),
    ("h", 3600.0),
    ("ms", 0.001),
    ("min", 60.0),
    ("m", 60.0),
    ("s", 1.0),
];

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quantity {
    pub value: f64,
    /// The worth of its last digit.
    pub tick: f64,
}

/// Each reader takes a number off the front of a text, and also returns the rest. A number that nothing follows may
/// have lost digits, and is not read.
impl Quantity {
    /// `2`, `0.25` or `1.5e+3`.
    pub fn plain(text: &str) -> Option<(Quantity, &str)> {
        Quantity::read(text, digits(text))
    }

    /// Also `8,192` and `8.19K`. Any other comma between digits may be a decimal one, so that is no number.
    pub fn grouped(text: &str) -> Option<(Quantity, &str)> {
        let mut whole = digits(text);
        while let Some(group) = text[whole..].strip_prefix(',').filter(|group| group.is_empty() || digits(group) > 0) {
            whole += (digits(group) == 3).then_some(4)?;
        }
        let (number, rest) = Quantity::read(text, whole)?;
        let scaled = SUFFIXES.iter().find_map(|&(suffix, factor)| {
            let rest = rest.strip_prefix(suffix).filter(|rest| !rest.starts_with(|c: char| c.is_ascii_alphabetic()))?;
            Some((number.times(factor), rest))
        });
        Some(scaled.unwrap_or((number, rest))).filter(|(number, _)| number.value < LARGEST)
    }

    /// Seconds, from `75.2`, `750ms`, `1h 2m 3s`, `1:02:03` or `4 days, 1:02:03`.
    pub fn duration(text: &str) -> Option<(Quantity, &str)> {
        let (mut sum, mut rest, mut goes_on) = Quantity::term(text)?;
        while goes_on && let Some((term, after, more)) = Quantity::term(rest.trim_start_matches([',', ' '])) {
            (sum, rest, goes_on) = (Quantity { value: sum.value + term.value, ..term }, after, more);
        }
        (!rest.is_empty() && sum.value < LARGEST).then_some((sum, rest))
    }

    /// One term of a duration, and whether one in smaller units may follow.
    fn term(text: &str) -> Option<(Quantity, &str, bool)> {
        let (mut sum, mut rest) = Quantity::grouped(text)?;
        if let Some((rest, seconds)) = UNITS.iter().find_map(|&(unit, size)| Some((rest.strip_prefix(unit)?, size))) {
            return Some((sum.times(seconds), rest, seconds > 1.0));
        }
        while let Some(after) = rest.strip_prefix(':').filter(|after| !after.starts_with(' ')) {
            let (part, after) = Quantity::plain(after)?;
            (sum, rest) = (Quantity { value: sum.value * 60.0 + part.value, ..part }, after);
        }
        Some((sum, rest, false))
    }

    /// `whole` is the length of the part before the point.
    fn read(text: &str, whole: usize) -> Option<(Quantity, &str)> {
        let decimals = text[whole..].strip_prefix('.').map_or(0, digits);
        let mut end = whole + decimals + usize::from(text[whole..].starts_with('.'));
        let mut exponent = 0;
        if let Some(power) = text[end..].strip_prefix(['e', 'E']) {
            let length = usize::from(power.starts_with(['+', '-']));
            let length = length + digits(&power[length..]);
            if length > 0 || power.is_empty() {
                (exponent, end) = (power[..length].parse::<i8>().ok()?.into(), end + 1 + length);
            }
        }
        let value: f64 = text[..end].replace(',', "").parse().ok()?;
        let tick = 10_f64.powi(exponent - decimals as i32);
        (whole > 0 && end < text.len() && value < LARGEST).then_some((Quantity { value, tick }, &text[end..]))
    }

    fn times(self, factor: f64) -> Quantity {
        Quantity { value: self.value * factor, tick: self.tick * factor }
    }
}

fn digits(text: &str) -> usize {
    text.bytes().take_while(u8::is_ascii_digit).count()
}
