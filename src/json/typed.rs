//! From bytes to a checked [`Json`], and from that to Rust's types. Neither step builds what nobody asks for.

use std::borrow::Borrow;
use std::fmt;
use std::sync::Arc;

use serde::de::value::{MapDeserializer, SeqDeserializer};
use serde::de::{IntoDeserializer, MapAccess, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, forward_to_deserialize_any};
use serde_json::{Error, Value};

use super::Json;
use super::text::VERBATIM;
use crate::text::shortened;

/// An error quotes a string of the wrong kind, with escapes that make it up to six times as long.
const QUOTED_BYTES: usize = 256;

/// What went wrong, after the path of the value at fault if there is one.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Invalid(String);

impl From<serde_path_to_error::Error<Error>> for Invalid {
    fn from(error: serde_path_to_error::Error<Error>) -> Invalid {
        Invalid(match error.path().to_string().as_str() {
            "." | "?" => error.inner().to_string(),
            path => format!("`{path}`: {}", error.inner()),
        })
    }
}

impl Json {
    /// Accepts what `serde_json` would as a `Value`.
    pub fn parse(bytes: Vec<u8>) -> Result<Json, Invalid> {
        let mut reader = serde_json::Deserializer::from_slice(&bytes);
        let Checked = serde_path_to_error::deserialize(&mut reader)?;
        reader.end().map_err(|error| Invalid(error.to_string()))?;
        let text = String::from_utf8(bytes).map_err(|error| Invalid(error.to_string()))?;
        Ok(Json::new(Arc::new(text)))
    }

    /// A member that is null counts as left out, as Python's `None` does, except within a [`super::Text`].
    pub fn to<T: for<'de> Deserialize<'de>>(&self) -> Result<T, Invalid> {
        Ok(serde_path_to_error::deserialize(Reader(self))?)
    }
}

/// Keeps nothing. Unlike `IgnoredAny`, it makes the parser look at numbers, escapes and depth.
struct Checked;

impl<'de> Deserialize<'de> for Checked {
    fn deserialize<D: Deserializer<'de>>(reader: D) -> Result<Checked, D::Error> {
        reader.deserialize_any(Checked)
    }
}

macro_rules! accept {
    ($($visit:ident($($kind:ty)?))*) => {
        $(fn $visit<E>(self $(, _: $kind)?) -> Result<Checked, E> { Ok(Checked) })*
    };
}

impl<'de> Visitor<'de> for Checked {
    type Value = Checked;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any JSON value")
    }

    accept! { visit_unit() visit_bool(bool) visit_u64(u64) visit_i64(i64) visit_f64(f64) visit_str(&str) }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Checked, A::Error> {
        while let Some(Checked) = items.next_element()? {}
        Ok(Checked)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Checked, A::Error> {
        while let Some((Checked, Checked)) = members.next_entry()? {}
        Ok(Checked)
    }
}

/// Holds a `Json` or borrows one.
struct Reader<J>(J);

impl<J: Borrow<Json>> IntoDeserializer<'_, Error> for Reader<J> {
    type Deserializer = Self;

    fn into_deserializer(self) -> Self {
        self
    }
}

impl<'de, J: Borrow<Json>> Deserializer<'de> for Reader<J> {
    type Error = Error;

    fn deserialize_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        let json = self.0.borrow();
        match json.as_scalar() {
            Some(Value::String(text)) => visitor.visit_string(shortened(text, QUOTED_BYTES)),
            Some(scalar) => scalar.clone().deserialize_any(visitor),
            None => match json.as_object() {
                Some(object) => {
                    let given = object.iter().filter(|(_, value)| !value.is_null());
                    MapDeserializer::new(given.map(|(key, value)| (key, Reader(value)))).deserialize_any(visitor)
                }
                None => SeqDeserializer::new(json.children().map(Reader)).deserialize_any(visitor),
            },
        }
    }

    fn deserialize_string<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        match self.0.borrow().as_str() {
            Some(text) => visitor.visit_str(text),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_option<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        if self.0.borrow().is_null() { visitor.visit_none() } else { visitor.visit_some(self) }
    }

    fn deserialize_enum<V: Visitor<'de>>(
        self,
        _: &'static str,
        _: &'static [&'static str],
        visitor: V,
    ) -> Result<V::Value, Error> {
        match self.0.borrow().as_str() {
            Some(name) => visitor.visit_enum(shortened(name, QUOTED_BYTES).into_deserializer()),
            None => self.deserialize_any(visitor),
        }
    }

    fn deserialize_newtype_struct<V: Visitor<'de>>(self, name: &'static str, visitor: V) -> Result<V::Value, Error> {
        if name == VERBATIM { visitor.visit_str(self.0.borrow().source()) } else { visitor.visit_newtype_struct(self) }
    }

    fn deserialize_ignored_any<V: Visitor<'de>>(self, visitor: V) -> Result<V::Value, Error> {
        visitor.visit_unit()
    }

    forward_to_deserialize_any! {
        bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str bytes byte_buf unit unit_struct seq tuple tuple_struct map
        struct identifier
    }
}
