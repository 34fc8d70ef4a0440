//! One line of the doctor's report.

use std::fmt;

use serde::Serialize;

use crate::text::Printable;

const WIDTH: usize = 100;
const INDENT: usize = 19;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// Not there, and perhaps not wanted.
    None,
    /// mfud works, but some figure will be missing or something is close to breaking.
    Warning,
    Failed,
}

#[derive(Debug, Serialize)]
pub struct Finding {
    pub check: &'static str,
    pub status: Verdict,
    pub found: String,
    pub advice: Option<String>,
}

impl Finding {
    pub fn new(check: &'static str, status: Verdict, found: impl Into<String>) -> Self {
        Self { check, status, found: found.into(), advice: None }
    }

    pub fn advise(self, advice: impl Into<String>) -> Self {
        Self { advice: Some(advice.into()), ..self }
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let status = match self.status {
            Verdict::Ok => "ok",
            Verdict::None => "-",
            Verdict::Warning => "warning",
            Verdict::Failed => "FAILED",
        };
        write!(f, "{status:<8}{:<11}{}", self.check, Printable(&self.found))?;
        let mut column = WIDTH;
        for word in self.advice.iter().flat_map(|advice| advice.split(' ')) {
            if column + word.len() >= WIDTH {
                column = INDENT - 1;
                write!(f, "\n{:column$}", "")?;
            }
            write!(f, " {}", Printable(word))?;
            column += 1 + word.len();
        }
        Ok(())
    }
}
