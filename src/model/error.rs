//! Why a model cannot be counted.

use crate::text::{Printable, shortened};

/// Names the key at fault and, where there is one, the fix.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct ModelError(String);

pub type Result<T, E = ModelError> = std::result::Result<T, E>;

impl ModelError {
    pub fn new(message: impl Into<String>) -> Self {
        Self(message.into())
    }

    /// A switch that changes the count in a way that mfud does not model.
    pub(super) fn unsupported(key: &str, value: impl ToString) -> Self {
        Self(format!(
            "`{key}` is {}, which changes the count in a way that mfud does not model; \
             write the model as blocks, or declare `flops_per_token`",
            shown(value)
        ))
    }
}

/// A user's value, short and safe enough for a message.
pub(super) fn shown(value: impl ToString) -> String {
    Printable(&shortened(&value.to_string(), 80)).to_string()
}
