//! What a person asks of the daemon. A request needs no hello, and is taken only from a user who may make it.

use serde::{Deserialize, Serialize};

use super::limits::REQUEST_BYTES;
use super::{TraceWish, Tracer};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Request {
    /// Takes the level of a run's open regression as its baseline.
    Accept { run: String },
    /// Lists the live runs, as the HTTP API does for anyone.
    Runs,
    /// From here on, the connection serves this trace alone.
    Profile(TraceWish),
    /// Likewise, for a rank that answers an order to trace.
    Tracer(Tracer),
}

impl Request {
    /// `None` for a line that is no request.
    pub fn parse(line: &[u8]) -> Option<Request> {
        if line.len() <= REQUEST_BYTES { serde_json::from_slice(line).ok() } else { None }
    }
}
