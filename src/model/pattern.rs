//! Regular expressions over module names, with a bound on the work that they cause.

use std::collections::hash_map::{Entry, HashMap};

use regex_lite::{Regex, RegexBuilder};

use super::error::{ModelError, Result};

/// What a state takes of regex-lite's size limit.
const STATE_BYTES: usize = 32;
/// Sizes are found to this precision.
const GRAIN_BYTES: usize = 256;
/// Compiling a byte of a pattern takes about as long as so many steps.
const STEPS_TO_COMPILE: usize = 16;

/// The steps that patterns may still take. A step is one state of a pattern at one byte of a name.
#[derive(Debug)]
pub struct Allowance(usize);

impl Default for Allowance {
    fn default() -> Self {
        Self(1 << 26)
    }
}

impl Allowance {
    fn spend(&mut self, steps: usize, key: &str) -> Result<()> {
        self.0 = self.0.checked_sub(steps).ok_or_else(|| {
            ModelError::new(format!(
                "`{key}` takes too long to match against this model's modules; use simpler patterns, or list the names"
            ))
        })?;
        Ok(())
    }
}

pub struct Pattern {
    /// The setting that it came from.
    key: String,
    regex: Regex,
    states: usize,
    /// A pattern without a digit cannot tell one digit from another, so its answers hold for other layers too.
    answers: Option<HashMap<String, bool>>,
}

impl Pattern {
    /// `None` unless it is a regular expression of at most `limit` bytes, both as text and compiled.
    pub fn new(key: String, text: &str, limit: usize, allowance: &mut Allowance) -> Result<Option<Self>> {
        if text.len() > limit {
            return Ok(None);
        }
        let mut compile = |grains: usize| -> Result<_> {
            allowance.spend(STEPS_TO_COMPILE * text.len(), &key)?;
            Ok(RegexBuilder::new(text).size_limit(grains * GRAIN_BYTES).build().ok())
        };
        // The library tells a pattern's size only by refusing it.
        let (mut too_few, mut enough) = (0, limit / GRAIN_BYTES);
        let Some(regex) = compile(enough)? else { return Ok(None) };
        while enough - too_few > 1 {
            let grains = too_few.midpoint(enough);
            *if compile(grains)?.is_some() { &mut enough } else { &mut too_few } = grains;
        }
        let answers = (!text.contains(|c: char| c.is_ascii_digit())).then(HashMap::new);
        Ok(Some(Self { key, regex, states: enough * GRAIN_BYTES / STATE_BYTES, answers }))
    }

    pub fn matches(&mut self, name: &str, allowance: &mut Allowance) -> Result<bool> {
        let mut search = || allowance.spend(self.states * name.len(), &self.key).map(|()| self.regex.is_match(name));
        let Some(answers) = &mut self.answers else { return search() };
        Ok(match answers.entry(name.replace(|c: char| c.is_ascii_digit(), "0")) {
            Entry::Occupied(known) => *known.get(),
            Entry::Vacant(place) => *place.insert(search()?),
        })
    }
}
