//! Why a line or a connection was refused.

use serde::Serialize;
use strum::{EnumIter, IntoStaticStr};

use crate::text::shortened;

/// A message may quote what the rank sent, which can be megabytes.
const MESSAGE_BYTES: usize = 512;

/// The kind of a rejection: the `reason` of its reply and of `mfud_rejected_messages_total`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr, EnumIter)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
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
    /// A request from a user who is neither the run's, the daemon's nor root.
    Forbidden,
}

impl Fault {
    pub fn because(self, message: impl AsRef<str>) -> Rejection {
        Rejection { reason: self, message: shortened(message.as_ref(), MESSAGE_BYTES) }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, thiserror::Error)]
#[error("{message}")]
pub struct Rejection {
    pub message: String,
    pub reason: Fault,
}
