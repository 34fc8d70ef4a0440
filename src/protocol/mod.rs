//! Protocol version 1: what ranks send, and what is refused before it reaches the ledger.

mod hello;
pub mod limits;
mod rejection;
mod report;
#[cfg(test)]
mod tests;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub use hello::{Device, FlopsSource, Hello, Parallel, TokenScope, Workload};
pub use rejection::{Fault, Rejection};
pub use report::{Counts, Report};

use crate::json;

pub const VERSION: u64 = 1;

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Message {
    Hello(Box<Hello>),
    Step(Report),
    Bye,
}

/// Reads one line, without its newline, and checks all that can be checked without knowing earlier lines.
pub fn parse(line: &[u8]) -> Result<Message, Rejection> {
    let brackets = memchr::memchr2_iter(b'{', b'[', line).count();
    if brackets > limits::NESTING && json::nests_deeper_than(line, limits::NESTING) {
        return Err(Fault::Limit.because(format!("a line may have at most {} levels of nesting", limits::NESTING)));
    }
    if brackets > limits::CONTAINERS && json::containers(line) > limits::CONTAINERS {
        return Err(Fault::Limit.because(format!("a line may have at most {} objects and arrays", limits::CONTAINERS)));
    }
    // Nearly every line is a well-formed report, which needs one pass and no record of where an error would be.
    let is_step = line.starts_with(br#"{"type":"step","#) || line.starts_with(br#"{"type": "step","#);
    let quick = is_step.then(|| serde_json::from_str(str::from_utf8(line).ok()?).ok()).flatten();
    let message = match quick {
        Some(report) => Message::Step(report),
        None => parse_any(line)?,
    };
    match &message {
        Message::Hello(hello) => hello.check()?,
        Message::Step(report) => report.check()?,
        Message::Bye => {}
    }
    Ok(message)
}

fn parse_any(line: &[u8]) -> Result<Message, Rejection> {
    let mut value = read(&json::quote_non_finite(line))?;
    if !value.is_object() {
        return Err(Fault::Malformed.because("a line must be a JSON object"));
    }
    drop_nulls(&mut value);
    match value["type"].as_str() {
        Some("hello") => match value.get("v") {
            Some(v) if *v != VERSION => {
                Err(Fault::Version.because(format!("`v` is {v}, and this daemon speaks protocol version {VERSION}")))
            }
            _ => Ok(Message::Hello(fields(value)?)),
        },
        Some("step") => Ok(Message::Step(fields(value)?)),
        Some("bye") => Ok(Message::Bye),
        _ => Err(Fault::Malformed.because(format!("`type` must be hello, step or bye, not {}", value["type"]))),
    }
}

fn read(text: &[u8]) -> Result<Value, Rejection> {
    let mut reader = serde_json::Deserializer::from_slice(text);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| malformed("not valid JSON: ", &error))?;
    reader.end().map_err(|error| Fault::Malformed.because(format!("not valid JSON: {error}")))?;
    Ok(value)
}

fn fields<T: DeserializeOwned>(value: Value) -> Result<T, Rejection> {
    serde_path_to_error::deserialize(value).map_err(|error| malformed("", &error))
}

fn malformed(prefix: &str, error: &serde_path_to_error::Error<serde_json::Error>) -> Rejection {
    Fault::Malformed.because(match error.path().to_string().as_str() {
        "." | "?" => format!("{prefix}{}", error.inner()),
        path => format!("{prefix}`{path}`: {}", error.inner()),
    })
}

/// Python's `None` means that a field was left out. In a config or in LoRA settings it has a meaning of its own.
fn drop_nulls(value: &mut Value) {
    if let Value::Object(fields) = value {
        fields.retain(|_, field| !field.is_null());
        let ours = fields.iter_mut().filter(|(key, _)| !matches!(key.as_str(), "model" | "lora"));
        ours.for_each(|(_, field)| drop_nulls(field));
    }
}

impl<'de> Deserialize<'de> for Message {
    /// A stored message is read, and checked, as it was when it arrived.
    fn deserialize<D: serde::Deserializer<'de>>(reader: D) -> Result<Self, D::Error> {
        let raw = Box::<serde_json::value::RawValue>::deserialize(reader)?;
        parse(raw.get().as_bytes()).map_err(serde::de::Error::custom)
    }
}
