//! JSON as ranks send it: with Python's bare `NaN` and `Infinity`, and megabytes long where only a few keys matter.

#[cfg(test)]
mod tests;
mod text;
mod tree;
mod typed;

use std::borrow::Cow;

pub use text::Text;
pub use tree::{Json, MAX_ENTRIES, Object};

/// Replaces each bare `NaN`, `Infinity` and `-Infinity` by `null`. Text inside strings is left alone.
pub fn without_non_finite(text: &[u8]) -> Cow<'_, [u8]> {
    replace_non_finite(text, |_| "null".into())
}

/// Puts each bare `NaN`, `Infinity` and `-Infinity` in quotes, so that a field that needs a number can refuse it.
pub fn quote_non_finite(text: &[u8]) -> Cow<'_, [u8]> {
    replace_non_finite(text, |word| format!("\"{word}\""))
}

fn replace_non_finite(text: &[u8], replacement: fn(&str) -> String) -> Cow<'_, [u8]> {
    const WORDS: [&str; 3] = ["NaN", "Infinity", "-Infinity"];
    let mut cleaned = Vec::new();
    let mut copied = 0;
    for (at, byte) in outside_strings(text) {
        if matches!(byte, b'N' | b'I' | b'-')
            && at >= copied
            && let Some(word) = WORDS.iter().find(|word| text[at..].starts_with(word.as_bytes()))
        {
            cleaned.extend_from_slice(&text[copied..at]);
            cleaned.extend_from_slice(replacement(word).as_bytes());
            copied = at + word.len();
        }
    }
    if copied == 0 {
        return Cow::Borrowed(text);
    }
    cleaned.extend_from_slice(&text[copied..]);
    Cow::Owned(cleaned)
}

/// Whether arrays and objects nest more than `limit` levels deep.
pub fn nests_deeper_than(text: &[u8], limit: usize) -> bool {
    let mut depth = 0_usize;
    outside_strings(text).any(|(_, byte)| {
        match byte {
            b'[' | b'{' => depth += 1,
            b']' | b'}' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth > limit
    })
}

/// How many arrays and objects there are, at any depth.
pub fn containers(text: &[u8]) -> usize {
    outside_strings(text).filter(|(_, byte)| matches!(byte, b'[' | b'{')).count()
}

/// The bytes that are not part of a string, with their offsets.
fn outside_strings(text: &[u8]) -> impl Iterator<Item = (usize, u8)> {
    let (mut inside, mut escaped) = (false, false);
    text.iter().copied().enumerate().filter(move |&(_, byte)| {
        let outside = !inside && byte != b'"';
        inside ^= byte == b'"' && !escaped;
        escaped = inside && !escaped && byte == b'\\';
        outside
    })
}

/// The strings, other scalars and punctuation marks of valid JSON, with their offsets.
fn tokens(text: &str) -> impl Iterator<Item = (usize, &str)> {
    let (bytes, mut end) = (text.as_bytes(), 0);
    std::iter::from_fn(move || {
        while bytes.get(end)?.is_ascii_whitespace() {
            end += 1;
        }
        let start = end;
        end += 1;
        match bytes[start] {
            b'[' | b']' | b'{' | b'}' | b',' | b':' => {}
            b'"' => {
                while end < bytes.len() && bytes[end] != b'"' {
                    end += 1 + usize::from(bytes[end] == b'\\');
                }
                end += 1;
            }
            _ => {
                while end < bytes.len() && !matches!(bytes[end], b',' | b']' | b'}' | ..=b' ') {
                    end += 1;
                }
            }
        }
        Some((start, text.get(start..end)?))
    })
}

/// What a string token says.
fn unquoted(token: &str) -> Cow<'_, str> {
    match token.contains('\\') {
        true => Cow::Owned(serde_json::from_str(token).unwrap_or_default()),
        false => Cow::Borrowed(token.trim_matches('"')),
    }
}
