//! What serde_json lacks for JSON as ranks send it: Python's bare `NaN` and `Infinity`, and limits to check beforehand.

use std::borrow::Cow;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::{RawValue, to_raw_value};

/// A value that is kept as its text, which can be fifty times smaller than a `Value`. Copies share the text.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Text(Arc<RawValue>);

impl Text {
    pub fn as_str(&self) -> &str {
        self.0.get()
    }

    pub fn is_object(&self) -> bool {
        self.as_str().starts_with('{')
    }

    pub fn is_string(&self) -> bool {
        self.as_str().starts_with('"')
    }

    pub fn to_value(&self) -> Value {
        serde_json::from_str(self.as_str()).unwrap_or_default()
    }
}

impl PartialEq for Text {
    fn eq(&self, other: &Text) -> bool {
        self.as_str() == other.as_str()
    }
}

impl From<&Value> for Text {
    fn from(value: &Value) -> Text {
        Text(to_raw_value(value).expect("a value has only text keys").into())
    }
}

impl From<Value> for Text {
    fn from(value: Value) -> Text {
        Text::from(&value)
    }
}

/// A JSON string.
impl From<&str> for Text {
    fn from(string: &str) -> Text {
        Value::from(string).into()
    }
}

/// An error's message, after the path of the value at fault if there is one.
pub fn explain(error: &serde_path_to_error::Error<serde_json::Error>) -> String {
    match error.path().to_string().as_str() {
        "." | "?" => error.inner().to_string(),
        path => format!("`{path}`: {}", error.inner()),
    }
}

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
