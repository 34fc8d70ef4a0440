//! From the bytes of a file that a person has saved to text, and to JSON.

use anyhow::{Result, anyhow, ensure};
use serde_json::Value;

use crate::json::without_non_finite;
use crate::text::decode;

/// How the text begins where the parser stopped, and what to do about it.
const HINTS: [(&[&str], &str); 7] = [
    (&["//", "/*", "#"], "JSON has no comments"),
    (&["```"], "remove the Markdown fence around it"),
    (&["'", "“", "”", "‘", "’"], "use straight double quotes"),
    (&["True", "False", "None"], "write true, false and null, not Python's words for them"),
    (&["\0"], "this looks like UTF-16 without a byte-order mark: save it as UTF-8"),
    (&["<"], "this is a web page: download the raw file"),
    (&["version https://git-lfs"], "this is a pointer of Git LFS: run `git lfs pull`"),
];

/// A config file. Text that was copied from a web page is indented with spaces that do not break.
pub fn parse(bytes: &[u8]) -> Result<Value> {
    let text = decode(bytes).replace('\u{a0}', " ");
    ensure!(!text.trim().is_empty(), "it is empty");
    let text = without_non_finite(text.as_bytes());
    serde_json::from_slice(&text).map_err(|error| match hint(&text, &error) {
        Some(hint) => anyhow!("{error}; {hint}"),
        None => error.into(),
    })
}

fn hint(text: &[u8], error: &serde_json::Error) -> Option<&'static str> {
    let line = text.split(|&byte| byte == b'\n').nth(error.line().checked_sub(1)?)?;
    let rest = line.get(error.column().checked_sub(1)?..)?;
    let found = HINTS.iter().find(|(starts, _)| starts.iter().any(|start| rest.starts_with(start.as_bytes())));
    found.map(|(_, hint)| *hint)
}
