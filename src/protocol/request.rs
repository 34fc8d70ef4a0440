//! What a person asks of the daemon. A request needs no hello, and is taken only from a user who may make it.

use serde::{Deserialize, Serialize};

/// Room for a run's name with every byte escaped.
const REQUEST_BYTES: usize = 2048;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "lowercase")]
pub enum Request {
    /// Takes the level of a run's open regression as its baseline.
    Accept { run: String },
}

impl Request {
    /// `None` for a line that is no request.
    pub fn parse(line: &[u8]) -> Option<Request> {
        if line.len() <= REQUEST_BYTES { serde_json::from_slice(line).ok() } else { None }
    }
}
