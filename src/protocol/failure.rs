//! Why a rank ends without finishing, as it says in its last report.

use serde::{Deserialize, Serialize};
use serde_with::skip_serializing_none;

use super::Rejection;
use super::limits::check_label;

#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Failure {
    /// The name of the exception's type.
    pub exception: Option<String>,
    pub message: Option<String>,
    /// Where it was raised, as `train.py:41 in load`.
    pub location: Option<String>,
    pub exit_code: Option<i32>,
}

impl Failure {
    pub(super) fn check(&self) -> Result<(), Rejection> {
        let texts = [
            ("failure.exception", &self.exception),
            ("failure.message", &self.message),
            ("failure.location", &self.location),
        ];
        texts.iter().try_for_each(|(field, text)| text.as_ref().map_or(Ok(()), |text| check_label(field, text)))
    }
}
