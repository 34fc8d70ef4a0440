//! A JSON value that is kept as its text, which can be fifty times smaller than a `serde_json::Value`.

use std::fmt;
use std::sync::Arc;

use serde::de::Visitor;
use serde::{Deserialize, Deserializer, Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;

use super::Json;

/// A deserializer that is asked for a newtype of this name may answer with the value's text.
pub(super) const VERBATIM: &str = "mfud::json::Text";

/// Valid JSON without white space. Copies share the text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Text(pub(super) Arc<String>);

impl Text {
    fn compacted(valid: &str) -> Text {
        let mut text = String::with_capacity(valid.len());
        text.extend(super::tokens(valid).map(|(_, token)| token));
        text.shrink_to_fit();
        Text(Arc::new(text))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }

    pub fn is_object(&self) -> bool {
        self.0.starts_with('{')
    }

    pub fn is_string(&self) -> bool {
        self.0.starts_with('"')
    }

    /// The same value, with `stand_in` for each string that `is_hidden`. That is also told whether the string lies, at
    /// any depth, under a key that `is_marked`. `None` if the text would have more than `limit` bytes.
    pub fn hiding(
        &self,
        stand_in: &str,
        limit: usize,
        is_marked: impl Fn(&str) -> bool,
        is_hidden: impl Fn(&str, bool) -> bool,
    ) -> Option<Text> {
        let stand_in = Value::from(stand_in).to_string();
        let mut text = String::with_capacity(self.0.len().min(limit));
        // The depth of the object whose current member has a marked key.
        let (mut depth, mut marked_at) = (0_usize, None);
        let mut tokens = super::tokens(&self.0).map(|(_, token)| token).peekable();
        while let Some(mut token) = tokens.next() {
            match token.as_bytes()[0] {
                b'{' | b'[' => depth += 1,
                b'}' | b']' | b',' => {
                    marked_at = marked_at.filter(|at| *at < depth);
                    depth -= usize::from(token != ",");
                }
                b'"' if tokens.peek() == Some(&":") => {
                    marked_at = marked_at.or_else(|| is_marked(&super::unquoted(token)).then_some(depth));
                }
                b'"' if is_hidden(&super::unquoted(token), marked_at.is_some()) => token = &stand_in,
                _ => {}
            }
            if text.len() + token.len() > limit {
                return None;
            }
            text.push_str(token);
        }
        Some(Text(Arc::new(text)))
    }
}

impl From<&Value> for Text {
    fn from(value: &Value) -> Text {
        Text(Arc::new(value.to_string()))
    }
}

impl From<Value> for Text {
    fn from(value: Value) -> Text {
        Text::from(&value)
    }
}

/// A copy, which does not keep the text around it alive.
impl From<&Json> for Text {
    fn from(json: &Json) -> Text {
        Text::compacted(json.source())
    }
}

/// A JSON string.
impl From<&str> for Text {
    fn from(string: &str) -> Text {
        Value::from(string).into()
    }
}

impl Serialize for Text {
    fn serialize<S: Serializer>(&self, writer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(&self.0).map_err(serde::ser::Error::custom)?.serialize(writer)
    }
}

/// Through [`Json`] the text is only copied. Any other deserializer builds the value on the way.
impl<'de> Deserialize<'de> for Text {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Text, D::Error> {
        reader.deserialize_newtype_struct(VERBATIM, TextVisitor)
    }
}

struct TextVisitor;

impl<'de> Visitor<'de> for TextVisitor {
    type Value = Text;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    fn visit_str<E>(self, verbatim: &str) -> Result<Text, E> {
        Ok(Text::compacted(verbatim))
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, reader: D) -> Result<Text, D::Error> {
        Value::deserialize(reader).map(Text::from)
    }
}
