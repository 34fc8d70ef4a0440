//! Why a line or a connection was refused.

use serde::Serialize;

use crate::text::shortened;

/// A message may quote what the rank sent, which can be megabytes.
const MESSAGE_BYTES: usize = 512;

/// The kind of a rejection: the `reason` of its reply and of `mfud_rejected_messages_total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(into = "&str")]
pub enum Fault {
    Malformed,
    TooLong,
    OutOfRange,
    OutOfOrder,
    Backwards,
    Limit,
    Version,
    /// Another connection has this rank now, or the run no longer has this rank.
    TakenOver,
}

impl Fault {
    pub const ALL: [Fault; 8] = [
        Fault::Malformed,
        Fault::TooLong,
        Fault::OutOfRange,
        Fault::OutOfOrder,
        Fault::Backwards,
        Fault::Limit,
        Fault::Version,
        Fault::TakenOver,
    ];

    pub fn because(self, message: impl AsRef<str>) -> Rejection {
        Rejection { reason: self, message: shortened(message.as_ref(), MESSAGE_BYTES) }
    }
}

impl From<Fault> for &'static str {
    fn from(fault: Fault) -> Self {
        match fault {
            Fault::Malformed => "malformed",
            Fault::TooLong => "too_long",
            Fault::OutOfRange => "out_of_range",
            Fault::OutOfOrder => "out_of_order",
            Fault::Backwards => "backwards",
            Fault::Limit => "limit",
            Fault::Version => "version",
            Fault::TakenOver => "taken_over",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub message: String,
    pub reason: Fault,
}
