//! Checked access to the keys of a config.

use std::cell::RefCell;
use std::collections::{BTreeMap, BTreeSet};

use serde_json::{Map, Value};

use super::error::{ModelError, Result, shown};

/// Widths and counts above this are mistakes. The bound also keeps a product of two within 64 bits.
const MAX_SIZE: u64 = 1 << 22;
/// Vocabularies, windows and position tables may be larger.
const MAX_LENGTH: u64 = 1 << 32;
pub const MAX_LAYERS: u64 = 1024;
const MAX_ENTRIES: usize = 4096;

/// How a family writes its configs.
#[derive(Clone, Copy)]
pub struct KeyAliases {
    /// Pairs of the name that mfud asks for and a name that the family uses for it.
    pub spellings: &'static [(&'static str, &'static str)],
    /// What the family's config class assumes for an omitted key, as `key=value` words.
    pub defaults: &'static str,
    /// Keys that other families honour and this one does not read.
    pub ignores: &'static [&'static str],
}

impl KeyAliases {
    pub const PLAIN: Self = Self { spellings: &[], defaults: "", ignores: &[] };

    /// Every name of `key`: the family's own first.
    pub fn names<'k>(&self, key: &'k str) -> Vec<&'k str> {
        let key = self.spellings.iter().find(|(_, own)| *own == key).map_or(key, |(common, _)| common);
        self.spellings.iter().filter(|(common, _)| *common == key).map(|(_, own)| *own).chain([key]).collect()
    }
}

pub struct Config<'a> {
    values: &'a Map<String, Value>,
    aliases: KeyAliases,
    defaults: BTreeMap<&'static str, Value>,
    /// Where the object lies in the whole config, as in `text_config.`.
    prefix: String,
    asked: RefCell<BTreeSet<&'static str>>,
    defaulted: RefCell<BTreeSet<String>>,
}

impl<'a> Config<'a> {
    pub fn new(values: &'a Map<String, Value>, aliases: KeyAliases, prefix: impl Into<String>) -> Self {
        let (defaults, asked, defaulted) = <_>::default();
        Self { values, aliases, defaults, prefix: prefix.into(), asked, defaulted }.with_defaults(aliases.defaults)
    }

    /// With further `key=value` words for what is omitted.
    pub fn with_defaults(mut self, words: &'static str) -> Self {
        let words = words.split_whitespace().filter_map(|word| word.split_once('='));
        self.defaults.extend(words.map(|(key, value)| (key, literal(value))));
        self
    }

    /// The value under any spelling, else the family's default. An explicit null is not replaced by the default.
    pub fn get(&self, key: &'static str) -> Option<&Value> {
        let names = self.aliases.names(key);
        self.asked.borrow_mut().extend(&names);
        let given = names.iter().rev().filter_map(|name| self.values.get(*name));
        let given = given.filter(|_| !self.aliases.ignores.contains(&key)).min_by_key(|value| value.is_null());
        given.or_else(|| self.default(key)).filter(|value| !value.is_null())
    }

    fn default(&self, key: &'static str) -> Option<&Value> {
        let value = self.defaults.get(key)?;
        if value.as_f64().is_some() && !self.aliases.ignores.contains(&key) {
            self.defaulted.borrow_mut().insert(format!("{} = {value}", self.name(key)));
        }
        Some(value)
    }

    /// The key as this config spells it.
    pub fn name(&self, key: &str) -> String {
        let names = self.aliases.names(key);
        let name = names.iter().rev().find(|name| self.values.contains_key(**name)).unwrap_or(&names[0]);
        format!("{}{name}", self.prefix)
    }

    pub fn invalid(&self, key: &'static str, wanted: &str) -> ModelError {
        let name = self.name(key);
        ModelError::new(match self.get(key) {
            Some(value) => format!("`{name}` is {}, but must be {wanted}", shown(value)),
            None => format!("`{name}` is missing; add it to the config as {wanted}"),
        })
    }

    pub fn unsupported(&self, key: &'static str) -> ModelError {
        ModelError::unsupported(&self.name(key), self.get(key).map_or("null".into(), Value::to_string))
    }

    pub fn within(&self, key: &'static str, least: u64, most: u64) -> Result<u64> {
        let number = self.get(key).and_then(whole).filter(|number| (least..=most).contains(number));
        number.ok_or_else(|| self.invalid(key, &format!("a whole number from {least} to {most}")))
    }

    /// A width or count that must be there.
    pub fn size(&self, key: &'static str) -> Result<u64> {
        self.within(key, 1, MAX_SIZE)
    }

    pub fn optional_size(&self, key: &'static str) -> Result<Option<u64>> {
        self.get(key).map(|_| self.size(key)).transpose()
    }

    pub fn size_or(&self, key: &'static str, otherwise: u64) -> Result<u64> {
        Ok(self.optional_size(key)?.unwrap_or(otherwise))
    }

    /// A number of things of which there may be none.
    pub fn count(&self, key: &'static str) -> Result<u64> {
        self.get(key).map_or(Ok(0), |_| self.within(key, 0, MAX_SIZE))
    }

    /// A vocabulary, window or number of positions.
    pub fn length(&self, key: &'static str) -> Result<u64> {
        self.within(key, 1, MAX_LENGTH)
    }

    pub fn layers(&self, key: &'static str) -> Result<u64> {
        self.within(key, 1, MAX_LAYERS)
    }

    /// The size under `key` or `otherwise`, which has to divide `whole`.
    pub fn divisor(&self, key: &'static str, whole: u64, otherwise: u64) -> Result<u64> {
        let size = Some(self.size_or(key, otherwise)?).filter(|size| whole.is_multiple_of(*size));
        size.ok_or_else(|| self.invalid(key, &format!("a divisor of {whole}")))
    }

    pub fn optional_length(&self, key: &'static str) -> Result<Option<u64>> {
        self.get(key).map(|_| self.length(key)).transpose()
    }

    pub fn flag_or(&self, key: &'static str, otherwise: bool) -> Result<bool> {
        self.get(key).map_or(Ok(otherwise), |value| value.as_bool().ok_or_else(|| self.invalid(key, "true or false")))
    }

    pub fn flag(&self, key: &'static str) -> Result<bool> {
        self.flag_or(key, false)
    }

    /// Whether the key holds anything but null, false, zero or an empty container.
    pub fn is_on(&self, key: &'static str) -> bool {
        self.get(key).is_some_and(|value| match value {
            Value::Array(items) => !items.is_empty(),
            Value::Object(members) => !members.is_empty(),
            other => other.as_bool() != Some(false) && other.as_f64() != Some(0.0),
        })
    }

    pub fn text(&self, key: &'static str) -> Result<Option<&str>> {
        self.get(key).map(|value| value.as_str().ok_or_else(|| self.invalid(key, "a string"))).transpose()
    }

    /// A list of bounded length.
    pub fn list(&self, key: &'static str) -> Result<Option<&[Value]>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let items = value.as_array().filter(|items| items.len() <= MAX_ENTRIES);
        Ok(Some(items.ok_or_else(|| self.invalid(key, &format!("a list of at most {MAX_ENTRIES} entries")))?))
    }

    /// Whether a list of layer numbers names `layer`, if there is such a list.
    pub fn lists_layer(&self, key: &'static str, layer: u64) -> Result<Option<bool>> {
        let Some(items) = self.list(key)? else { return Ok(None) };
        let listed = items.iter().try_fold(false, |listed, item| Some(listed | (item.as_u64()? == layer)));
        listed.map(Some).ok_or_else(|| self.invalid(key, "a list of layer numbers"))
    }

    /// The entry for `layer` of a list with one entry per layer, if there is such a list.
    pub fn of_layer(&self, key: &'static str, layer: u64) -> Result<Option<&Value>> {
        let Some(items) = self.list(key)? else { return Ok(None) };
        Ok(Some(items.get(layer as usize).ok_or_else(|| self.invalid(key, "a list with an entry for each layer"))?))
    }

    /// The size under `key`, which is one number for all layers or a list with one for each.
    pub fn size_in_layer(&self, key: &'static str, layer: u64) -> Result<u64> {
        if !self.get(key).is_some_and(Value::is_array) {
            return self.size(key);
        }
        let size = self.sizes(key)?.get(layer as usize).copied();
        size.ok_or_else(|| self.invalid(key, "a list with an entry for each layer"))
    }

    /// A list of widths or counts that must be there.
    pub fn sizes(&self, key: &'static str) -> Result<Vec<u64>> {
        let sizes = |items: &[Value]| -> Option<Vec<u64>> {
            items.iter().map(|item| whole(item).filter(|size| (1..=MAX_SIZE).contains(size))).collect()
        };
        let sizes = self.list(key)?.and_then(sizes).filter(|sizes| !sizes.is_empty());
        sizes.ok_or_else(|| self.invalid(key, &format!("a list of whole numbers from 1 to {MAX_SIZE}")))
    }

    /// `width` times the factor under `key`, rounded down.
    pub fn scaled(&self, key: &'static str, width: u64) -> Result<u64> {
        let factor = self.get(key).and_then(Value::as_f64).filter(|factor| (0.01..=100.0).contains(factor));
        Ok((width as f64 * factor.ok_or_else(|| self.invalid(key, "a number from 0.01 to 100"))?) as u64)
    }

    /// Whether a list of zeros and ones, one for each layer, has a one for `layer`, if there is such a list.
    pub fn marks_layer(&self, key: &'static str, layer: u64) -> Result<Option<bool>> {
        match self.of_layer(key, layer)?.map(Value::as_u64) {
            None => Ok(None),
            Some(Some(mark @ (0 | 1))) => Ok(Some(mark == 1)),
            Some(_) => Err(self.invalid(key, "a list of 0 and 1")),
        }
    }

    /// A nested object, read as a config of its own.
    pub fn section(&self, key: &'static str) -> Result<Option<Config<'_>>> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let values = value.as_object().ok_or_else(|| self.invalid(key, "an object"))?;
        Ok(Some(Config::new(values, KeyAliases::PLAIN, format!("{}.", self.name(key)))))
    }

    /// The size that the object `section` has as `inner`, else the one under `key`.
    pub fn size_also_in(&self, key: &'static str, section: &'static str, inner: &'static str) -> Result<u64> {
        let stated = self.section(section)?.map(|section| section.optional_size(inner)).transpose()?.flatten();
        stated.map_or_else(|| self.size(key), Ok)
    }

    /// The names that have been looked up so far.
    pub fn asked(&self) -> BTreeSet<&'static str> {
        self.asked.borrow().clone()
    }

    /// The entries of the config that have played no part so far.
    pub fn unread(&self) -> Vec<(&'a str, &'a Value)> {
        let is_read = |key: &&str| self.asked.borrow().contains(key) && !self.aliases.ignores.contains(key);
        self.values.iter().map(|(key, value)| (key.as_str(), value)).filter(|(key, _)| !is_read(key)).collect()
    }

    /// The numbers that have come from the family's defaults so far, as `key = value`.
    pub fn defaulted(&self) -> Vec<String> {
        self.defaulted.borrow().iter().cloned().collect()
    }
}

/// JSON if it is JSON, else the text itself.
pub fn literal(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|_| text.into())
}

/// Some writers spell 4096 as 4096.0.
fn whole(value: &Value) -> Option<u64> {
    value.as_f64().filter(|number| *number >= 0.0 && number.fract() == 0.0).map(|number| number as u64)
}
