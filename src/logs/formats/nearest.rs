//! Of the lines that no format reads, the one that looks most like a logged step.

use crate::text::shortened;

const COUNTERS: [&str; 3] = ["step", "iter", "batch"];
const COMPANIONS: [&str; 8] = ["loss", "time", "sec", "/s", "ms", "tok", "tps", "throughput"];
const SHOWN_BYTES: usize = 300;

#[derive(Default)]
pub struct Nearest {
    score: usize,
    pub line: Option<String>,
}

impl Nearest {
    pub fn offer(&mut self, line: &str) {
        let lower = line.to_ascii_lowercase();
        let is_counted = |(at, _): (usize, &str)| {
            let after_name = lower[at..].trim_start_matches(|c: char| c.is_ascii_alphabetic());
            after_name.trim_start_matches([' ', ':', '=', '[', '"', '\'']).starts_with(|c: char| c.is_ascii_digit())
        };
        if COUNTERS.iter().any(|counter| lower.match_indices(counter).take(8).any(is_counted)) {
            let score = 1 + COMPANIONS.iter().filter(|word| lower.contains(**word)).count();
            if score > self.score {
                *self = Nearest { score, line: Some(shortened(line.trim(), SHOWN_BYTES)) };
            }
        }
    }
}
