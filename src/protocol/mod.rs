//! Protocol version 1: what ranks send, and what is refused before it reaches the ledger.

mod hello;
pub mod limits;
mod rejection;
mod report;
#[cfg(test)]
mod tests;

use serde::Serialize;

pub use hello::{Device, FlopsSource, Hello, Parallel, TokenScope, Workload};
pub use rejection::{Fault, Rejection};
pub use report::{Counts, HiddenPauses, Report};

use crate::json::{self, Json};

pub const VERSION: u64 = 1;
/// The quick way takes no care of memory: its errors quote a value whole.
const QUICK_BYTES: usize = 64 << 10;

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
    let quick =
        (is_step && line.len() <= QUICK_BYTES).then(|| serde_json::from_str(str::from_utf8(line).ok()?).ok()).flatten();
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
    let json = Json::parse(json::quote_non_finite(line).into_owned())
        .map_err(|error| Fault::Malformed.because(format!("not valid JSON: {error}")))?;
    let fields = json.as_object().ok_or_else(|| Fault::Malformed.because("a line must be a JSON object"))?;
    let kind = fields.get("type");
    let message = match kind.and_then(Json::as_str) {
        Some("hello") => match fields.get("v").filter(|v| !v.is_null() && v.as_u64() != Some(VERSION)) {
            Some(v) => {
                let message = format!("`v` is {v}, and this daemon speaks protocol version {VERSION}");
                return Err(Fault::Version.because(message));
            }
            None => json.to().map(Message::Hello),
        },
        Some("step") => json.to().map(Message::Step),
        Some("bye") => Ok(Message::Bye),
        _ => {
            let kind = kind.map_or("null".into(), Json::to_string);
            return Err(Fault::Malformed.because(format!("`type` must be hello, step or bye, not {kind}")));
        }
    };
    message.map_err(|error| Fault::Malformed.because(error.to_string()))
}
