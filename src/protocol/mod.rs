//! Protocol version 1: what ranks send, and what is refused before it reaches the ledger.

mod calls;
mod failure;
mod hello;
pub mod limits;
mod measured;
mod rejection;
mod report;
mod request;
#[cfg(test)]
mod tests;
mod tracing;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use strum::VariantNames;

pub use calls::{CallCounts, CallKind, Counted, Recorded, RecordedCall, Recording, Unit};
pub use failure::Failure;
pub use hello::{Device, FlopsSource, Hello, Parallel, TokenScope, Workload};
pub use measured::{Measure, Measured};
pub use rejection::{Fault, Rejection};
pub use report::{Counts, HiddenPauses, Report};
pub use request::Request;
pub use tracing::{TraceOutcome, TracePlan, TraceProgress, TraceWish, Tracer, Verdict};

use crate::json;

pub const VERSION: u64 = 1;
/// The `type` of each message, as a client that asks for the daemon's capabilities is told.
pub const ACCEPTED_TYPES: &[&str] = Message::VARIANTS;

#[derive(Clone, Debug, PartialEq, Serialize, VariantNames)]
#[serde(tag = "type", rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(clippy::large_enum_variant, reason = "nearly every one is a report, so a box would save nothing")]
pub enum Message {
    Hello(Box<Hello>),
    Step(Report),
    Bye,
    Recording(Box<Recording>),
}

/// Reads one line, without its newline, and checks all that can be checked without knowing earlier lines.
pub fn parse(line: &[u8]) -> Result<Message, Rejection> {
    check_nesting(line)?;
    let message = match serde_json::from_slice(line) {
        Ok(Usual::Step(report)) => Message::Step(report),
        Err(_) => read(object(line)?)?,
    };
    match &message {
        Message::Hello(hello) => hello.check()?,
        Message::Step(report) => report.check()?,
        Message::Recording(recording) => recording.check()?,
        Message::Bye => {}
    }
    Ok(message)
}

/// Nearly every line is a sound report. Only the others need the slower reading that drops nulls and names a fault.
#[derive(Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Usual {
    Step(Report),
}

fn check_nesting(line: &[u8]) -> Result<(), Rejection> {
    if memchr::memchr2_iter(b'[', b'{', line).count() <= limits::NESTING {
        Ok(())
    } else if json::nests_deeper_than(line, limits::NESTING) {
        Err(Fault::Limit.because(format!("a line may have at most {} levels of nesting", limits::NESTING)))
    } else if json::containers(line) > limits::CONTAINERS {
        Err(Fault::Limit.because(format!("a line may have at most {} objects and arrays", limits::CONTAINERS)))
    } else {
        Ok(())
    }
}

fn object(line: &[u8]) -> Result<Map<String, Value>, Rejection> {
    let invalid = |problem: String| Fault::Malformed.because(format!("not valid JSON: {problem}"));
    let line = json::quote_non_finite(line);
    let mut reader = serde_json::Deserializer::from_slice(&line);
    let value = serde_path_to_error::deserialize(&mut reader).map_err(|error| invalid(json::explain(&error)))?;
    reader.end().map_err(|error| invalid(error.to_string()))?;
    let Value::Object(mut fields) = value else { return Err(Fault::Malformed.because("a line must be a JSON object")) };
    drop_nulls(&mut fields, false);
    Ok(fields)
}

/// Python's `None` counts as left out. Within `model` and `lora`, which are the user's own, a null keeps its meaning.
fn drop_nulls(fields: &mut Map<String, Value>, names_parts: bool) {
    fields.retain(|_, value| !value.is_null());
    for (key, value) in fields {
        if let Value::Object(inner) = value
            && (names_parts || !["model", "lora"].contains(&key.as_str()))
        {
            drop_nulls(inner, !names_parts && ["parts", "calls"].contains(&key.as_str()));
        }
    }
}

fn read(mut fields: Map<String, Value>) -> Result<Message, Rejection> {
    let kind = fields.remove("type").unwrap_or_default();
    match kind.as_str() {
        Some("hello") => match fields.get("v") {
            Some(v) if *v != VERSION => {
                Err(Fault::Version.because(format!("`v` is {v}, and this daemon speaks protocol version {VERSION}")))
            }
            _ => {
                if !fields.contains_key("precision") {
                    fields.insert("precision_assumed".into(), true.into());
                }
                typed(fields).map(Message::Hello)
            }
        },
        Some("step") => typed(fields).map(Message::Step),
        Some("recording") => typed(fields).map(Message::Recording),
        Some("bye") => Ok(Message::Bye),
        _ => Err(Fault::Malformed.because(format!("`type` must be hello, step or bye, not {kind}"))),
    }
}

fn typed<T: DeserializeOwned>(fields: Map<String, Value>) -> Result<T, Rejection> {
    let typed = serde_path_to_error::deserialize(Value::Object(fields));
    typed.map_err(|error| Fault::Malformed.because(json::explain(&error)))
}
