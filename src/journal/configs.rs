//! The models of hellos: stored once however many ranks share them, and without secrets.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::{Arc, LazyLock, Weak};

use regex_lite::Regex;
use serde_json::Value;

use super::record::{Config, Record};
use crate::protocol::Hello;

/// The most that the distinct configs of connected ranks may come to.
pub const KEPT_BYTES: usize = 32 << 20;
const REDACTED: &str = "[redacted]";

/// A `config` record, ready to be written.
pub struct Stored {
    pub id: u64,
    /// Empty where there was no room. A reader then finds no config, and gives no MFU rather than a wrong one.
    pub line: Vec<u8>,
}

/// The configs that some rank still holds on to.
#[derive(Default)]
pub struct Configs {
    hasher: RandomState,
    by_hash: HashMap<u64, Weak<Stored>>,
    last_id: u64,
}

impl Configs {
    /// Takes the models out of `hello`. All that are held may come to `limit` bytes.
    pub fn take_from(&mut self, hello: &mut Hello, limit: usize) -> Option<Arc<Stored>> {
        let (model, lora, mut parts) = (hello.model.take(), hello.lora.take(), mem::take(&mut hello.parts));
        if model.is_none() && lora.is_none() && parts.is_empty() {
            return None;
        }
        let hash = self.hasher.hash_one(serde_json::to_vec(&(&model, &lora, &parts)).unwrap_or_default());
        if let Some(known) = self.by_hash.get(&hash).and_then(Weak::upgrade) {
            return Some(known);
        }
        for part in parts.values_mut() {
            part.model = part.model.take().map(without_secrets);
            part.lora = part.lora.take().map(without_secrets);
        }
        self.last_id += 1;
        let (id, model, lora) = (self.last_id, model.map(without_secrets), lora.map(without_secrets));
        let mut line = Vec::new();
        Record::Config(Config { id, model, lora, parts }).write_line(&mut line);

        self.by_hash.retain(|_, stored| stored.strong_count() > 0);
        let kept: usize = self.by_hash.values().filter_map(Weak::upgrade).map(|stored| stored.line.len()).sum();
        let stored = Arc::new(Stored { id, line: if kept + line.len() <= limit { line } else { Vec::new() } });
        self.by_hash.insert(hash, Arc::downgrade(&stored));
        Some(stored)
    }
}

/// Blanks the text in a config that may be a credential. No FLOP count depends on such text, and numbers stay.
pub fn without_secrets(mut config: Value) -> Value {
    redact(&mut config, false);
    config
}

fn redact(value: &mut Value, under_secret_key: bool) {
    fn pattern(text: &str) -> Regex {
        Regex::new(text).expect("the pattern is a constant")
    }
    static SECRET_KEY: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"(?i)token$|key$|key_id$|secret|passw|credential|auth|cookie"));
    // A URL with a user or a query, or a token of the Hugging Face Hub.
    static SECRET_TEXT: LazyLock<Regex> = LazyLock::new(|| pattern(r"://[^/]*@|://.*\?|hf_[A-Za-z0-9]{30}"));

    match value {
        Value::String(text) => {
            let suspect = text.contains("://") || text.contains("hf_");
            if under_secret_key || (suspect && SECRET_TEXT.is_match(text)) {
                *text = REDACTED.into();
            }
        }
        Value::Array(items) => items.iter_mut().for_each(|item| redact(item, under_secret_key)),
        Value::Object(fields) => {
            for (key, field) in fields.iter_mut().filter(|(_, field)| !field.is_number()) {
                redact(field, under_secret_key || SECRET_KEY.is_match(key));
            }
        }
        _ => {}
    }
}
