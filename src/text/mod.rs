//! Text for people: users' own made safe to show, and numbers and tables made easy to read.

pub mod units;

use std::fmt::{self, Write};

use comfy_table::{CellAlignment, Table, presets};

/// Shows text on one line of a log or terminal: control and direction-changing characters are spelt as escapes.
pub struct Printable<'a>(pub &'a str);

impl fmt::Display for Printable<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for c in self.0.chars() {
            if c.is_control() || matches!(c, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}') {
                write!(f, "{}", c.escape_default())?;
            } else {
                f.write_char(c)?;
            }
        }
        Ok(())
    }
}

/// A file's bytes as text: UTF-8, or what its byte-order mark says, as Windows editors and shells write it.
pub fn decode(bytes: &[u8]) -> String {
    encoding_rs::UTF_8.decode(bytes).0.into_owned()
}

/// The innermost error, such as "connection refused". Those around it say less.
pub fn root_cause(error: impl Into<anyhow::Error>) -> String {
    error.into().root_cause().to_string()
}

/// At most `limit` bytes of `text`, with an ellipsis where something was cut.
pub fn shortened(text: &str, limit: usize) -> String {
    if text.len() <= limit {
        return text.to_owned();
    }
    format!("{}…", &text[..text.floor_char_boundary(limit.saturating_sub('…'.len_utf8()))])
}

/// A clause, with a capital letter and a full stop.
pub fn sentence(clause: &str) -> String {
    capitalised(clause.trim_end_matches('.')) + "."
}

pub fn capitalised(text: &str) -> String {
    let mut letters = text.chars();
    letters.next().into_iter().flat_map(char::to_uppercase).chain(letters).collect()
}

/// A whole number with thousands separators, as in `1,200`.
pub fn grouped(number: impl Into<u128>) -> String {
    let digits = number.into().to_string();
    let mut text = String::new();
    for (i, digit) in digits.chars().enumerate() {
        if i > 0 && (digits.len() - i).is_multiple_of(3) {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

/// A ratio as a percentage, with a decimal only where that tells something: `41%`, `40.5%`, `0.25%`. Only zero is `0%`.
pub fn percent(ratio: f64) -> String {
    let percent = ratio * 100.0;
    match percent.abs() {
        0.0 => "0%".into(),
        ..1e-6 => format!("{percent:.0e}%"),
        size @ ..0.01 => format!("{}%", trimmed(percent, (1.0 - size.log10().floor()) as usize)),
        size => format!("{}%", trimmed(percent, if size < 1.0 { 2 } else { 1 })),
    }
}

/// A number with at most this many decimals, which must be one or more, and no trailing zero among them.
pub fn trimmed(number: f64, decimals: usize) -> String {
    format!("{number:.decimals$}").trim_end_matches('0').trim_end_matches('.').into()
}

/// A number with an SI prefix on its unit, as in `51.47 GFLOP`.
pub fn scaled(number: f64, unit: &str) -> String {
    const PREFIXES: [&str; 9] = ["", "k", "M", "G", "T", "P", "E", "Z", "Y"];
    let step = ((number.max(1.0).log10() / 3.0) as usize).min(PREFIXES.len() - 1);
    let digits = if step == 0 { 0 } else { 2 };
    format!("{:.digits$} {}{unit}", number / 1000_f64.powi(step as i32), PREFIXES[step])
}

/// A table of figures, each row with its name on the left.
pub fn table(header: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    table_with_names(1, header, rows)
}

/// The first `names` columns are set to the left, and the figures after them to the right.
pub fn table_with_names(names: usize, header: &[impl ToString], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header.iter().map(ToString::to_string)).add_rows(rows);
    for (index, column) in table.column_iter_mut().enumerate() {
        column.set_padding((if index == 0 { 0 } else { 2 }, 0));
        column.set_cell_alignment(if index < names { CellAlignment::Left } else { CellAlignment::Right });
    }
    table.trim_fmt()
}

/// The known name that `given` is probably a misspelling of.
pub fn closest<'a>(given: &str, known: impl IntoIterator<Item = &'a str>) -> Option<&'a str> {
    let scored = known.into_iter().map(|name| (strsim::jaro_winkler(given, name), name));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|(_, name)| name)
}

/// As in `rank 2`, or `ranks 0, 1` with at most eight numbers.
pub fn ranks_named(ranks: &[u32]) -> String {
    let listed: Vec<_> = ranks.iter().take(8).map(u32::to_string).collect();
    let more = ranks.len() - listed.len();
    let more = if more > 0 { format!(" and {} more", grouped(more as u64)) } else { String::new() };
    format!("{} {}{more}", if ranks.len() == 1 { "rank" } else { "ranks" }, listed.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn escape_codes_and_newlines_stay_text() {
        assert_eq!(Printable("a\n\x1b[31mü").to_string(), r"a\n\u{1b}[31mü");
    }

    #[test]
    fn shortening_keeps_characters_whole() {
        assert_eq!(shortened("üüüüü", 8), "üü…");
    }

    #[test]
    fn percentages_drop_empty_decimals() {
        assert_eq!([0.0, 0.0025, 0.4, 0.4053, 1.0].map(percent), ["0%", "0.25%", "40%", "40.5%", "100%"]);
    }

    #[test]
    fn a_tiny_share_is_not_shown_as_none() {
        assert_eq!([4.2e-5, -3e-7, 2e-12, -0.0].map(percent), ["0.0042%", "-0.00003%", "2e-10%", "0%"]);
    }

    #[test]
    fn digits_are_grouped_in_threes() {
        assert_eq!([grouped(999_u32), grouped(1200_u32), grouped(1_000_000_u32)], ["999", "1,200", "1,000,000"]);
    }
}
