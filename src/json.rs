//! JSON as Python writes it, which may hold bare `NaN` and `Infinity`.

use std::borrow::Cow;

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
    for (at, _) in outside_strings(text) {
        if at >= copied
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn non_finite_words_become_null_outside_strings_only() {
        let text = br#"{"a":[NaN,-Infinity,Infinity],"NaN":"say \"Infinity\" \\","b":NaN}"#;
        let expected = br#"{"a":[null,null,null],"NaN":"say \"Infinity\" \\","b":null}"#;
        assert_eq!(&*without_non_finite(text), expected);
    }

    #[test]
    fn brackets_in_strings_are_not_nesting() {
        assert!(!nests_deeper_than(br#"{"a":["[[[["],"b":[]}"#, 2));
        assert!(nests_deeper_than(br#"{"a":[[]]}"#, 2));
    }
}
