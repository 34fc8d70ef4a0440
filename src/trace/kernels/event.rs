//! One event of a trace, as the profiler's versions spell it.
//!
//! The visitor is written out, since the profiler repeats keys, which a derived one refuses.

use std::borrow::Cow;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};

use serde::Deserialize;
use serde::de::{DeserializeSeed, Deserializer, Error, IgnoredAny, MapAccess, Visitor};
use serde_json::value::RawValue;

use super::products::Shapes;

/// The capitalised names are those of 2021.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(field_identifier)]
pub enum Category {
    #[serde(rename = "kernel", alias = "Kernel")]
    Kernel,
    #[serde(rename = "gpu_memcpy", alias = "Memcpy")]
    Copy,
    #[serde(rename = "gpu_memset", alias = "Memset")]
    Fill,
    #[serde(rename = "cuda_runtime", alias = "cuda_driver", alias = "xpu_runtime", alias = "Runtime")]
    Call,
    #[serde(rename = "cpu_op", alias = "Operator")]
    Operator,
    #[serde(rename = "user_annotation")]
    Annotation,
    #[serde(rename = "python_function")]
    Python,
    /// The profiler's own work.
    #[serde(rename = "overhead")]
    Overhead,
    #[default]
    #[serde(other)]
    Other,
}

#[derive(Default)]
pub struct Event<'a> {
    pub category: Category,
    /// Bytes, since the profiler copies names as they are, even if that makes no UTF-8.
    pub name: Cow<'a, [u8]>,
    /// Microseconds.
    pub start: Option<f64>,
    pub length: Option<f64>,
    pub process: u32,
    pub thread: u32,
    pub device: Option<u32>,
    pub correlation: Option<u32>,
    pub sequence: Option<u32>,
    group: Option<u32>,
    /// A send or a receive, which only two of its group's ranks take part in.
    is_pairwise: bool,
    pub shapes: Shapes<'a>,
}

/// The keys of an event and of its `args`.
#[derive(Deserialize)]
#[serde(field_identifier, rename_all = "lowercase")]
enum Key {
    Cat,
    Name,
    Ts,
    Dur,
    Pid,
    Tid,
    Args,
    Device,
    Correlation,
    #[serde(rename = "Sequence number")]
    Sequence,
    #[serde(rename = "Process Group Name", alias = "Process Group Ranks")]
    Group,
    #[serde(rename = "Collective name")]
    Collective,
    #[serde(rename = "Input Dims", alias = "Input dims")]
    Sizes,
    #[serde(rename = "Input type")]
    Types,
    #[serde(rename = "Concrete Inputs")]
    Values,
    #[serde(other)]
    Other,
}

/// The group of sends and receives.
pub const PAIRWISE: u32 = 0;

impl Event<'_> {
    pub fn group(&self) -> Option<u32> {
        if self.is_pairwise { Some(PAIRWISE) } else { self.group }
    }
}

impl<'de> Deserialize<'de> for Event<'de> {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Self, D::Error> {
        let mut event = Event::default();
        Fields { event: &mut event, are_arguments: false }.deserialize(parser)?;
        Ok(event)
    }
}

/// Fills an event from its own object, or from that of its `args`.
struct Fields<'a, 'de> {
    event: &'a mut Event<'de>,
    are_arguments: bool,
}

impl<'de> DeserializeSeed<'de> for Fields<'_, 'de> {
    type Value = ();

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_any(self)
    }
}

impl<'de> Visitor<'de> for Fields<'_, 'de> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an event")
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let event = self.event;
        while let Some(key) = fields.next_key()? {
            match (self.are_arguments, key) {
                (false, Key::Cat) => {
                    event.category = fields.next_value::<Option<_>>()?.unwrap_or_default();
                    if event.category == Category::Other {
                        return IgnoredAny.visit_map(fields).map(drop);
                    }
                }
                (false, Key::Name) => event.name = fields.next_value_seed(Name)?,
                (false, Key::Ts) => event.start = fields.next_value::<Number>()?.0,
                (false, Key::Dur) => event.length = fields.next_value::<Number>()?.0,
                (false, Key::Pid) => event.process = fields.next_value::<Number>()?.id().unwrap_or(0),
                (false, Key::Tid) => event.thread = fields.next_value::<Number>()?.id().unwrap_or(0),
                (false, Key::Args) => fields.next_value_seed(Fields { event, are_arguments: true })?,
                (true, Key::Device) => event.device = fields.next_value::<Number>()?.id(),
                (true, Key::Correlation) => event.correlation = fields.next_value::<Number>()?.id(),
                (true, Key::Sequence) => {
                    event.sequence = Number(fields.next_value::<Number>()?.0.filter(|number| *number >= 0.0)).id();
                }
                (true, Key::Group) => *event.group.get_or_insert(0) ^= hash(fields.next_value::<&RawValue>()?.get()),
                (true, Key::Collective) => {
                    event.is_pairwise = matches!(fields.next_value::<&RawValue>()?.get(), r#""send""# | r#""recv""#);
                }
                (true, Key::Sizes) => event.shapes.sizes = fields.next_value()?,
                (true, Key::Types) => event.shapes.types = fields.next_value()?,
                (true, Key::Values) => event.shapes.values = fields.next_value()?,
                _ => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        Ok(())
    }
}

pub fn hash(value: impl Hash) -> u32 {
    let mut hasher = DefaultHasher::new();
    value.hash(&mut hasher);
    hasher.finish() as u32
}

struct Name;

impl<'de> DeserializeSeed<'de> for Name {
    type Value = Cow<'de, [u8]>;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<Self::Value, D::Error> {
        parser.deserialize_bytes(self)
    }
}

impl<'de> Visitor<'de> for Name {
    type Value = Cow<'de, [u8]>;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a name")
    }

    fn visit_borrowed_bytes<E>(self, name: &'de [u8]) -> Result<Self::Value, E> {
        Ok(name.into())
    }

    fn visit_bytes<E>(self, name: &[u8]) -> Result<Self::Value, E> {
        Ok(name.to_vec().into())
    }
}

/// Some versions quote numbers, and name threads, as in `stream 7`. Such a name gets a number that stands for it.
struct Number(Option<f64>);

impl Number {
    fn id(&self) -> Option<u32> {
        self.0.map(|number| number as i64 as u32)
    }
}

impl<'de> Deserialize<'de> for Number {
    fn deserialize<D: Deserializer<'de>>(parser: D) -> Result<Number, D::Error> {
        parser.deserialize_any(Number(None))
    }
}

impl Visitor<'_> for Number {
    type Value = Number;

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a number")
    }

    fn visit_f64<E>(self, number: f64) -> Result<Number, E> {
        Ok(Number(Some(number)))
    }

    fn visit_u64<E: Error>(self, number: u64) -> Result<Number, E> {
        self.visit_f64(number as f64)
    }

    fn visit_i64<E: Error>(self, number: i64) -> Result<Number, E> {
        self.visit_f64(number as f64)
    }

    /// The stand-in is negative, so that it never passes for a time.
    fn visit_str<E: Error>(self, text: &str) -> Result<Number, E> {
        self.visit_f64(text.parse().unwrap_or_else(|_| -1.0 - f64::from(hash(text))))
    }

    fn visit_unit<E>(self) -> Result<Number, E> {
        Ok(self)
    }
}
