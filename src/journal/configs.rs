//! The models of hellos: stored once however many ranks share them, and without secrets.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::mem;
use std::sync::{Arc, Weak};

use serde_json::Value;

use super::record::{Config, Record};
use crate::json::Text;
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
        let (model, lora, parts) = (hello.model.take(), hello.lora.take(), mem::take(&mut hello.parts));
        let calls = hello.calls.take();
        if model.is_none() && lora.is_none() && parts.is_empty() && calls.is_none() {
            return None;
        }
        let mut config = Config { id: 0, model, lora, parts, calls };
        let hash = self.hasher.hash_one(line_of(&config));
        if let Some(known) = self.by_hash.get(&hash).and_then(Weak::upgrade) {
            return Some(known);
        }
        self.last_id += 1;
        config.id = self.last_id;

        self.by_hash.retain(|_, stored| stored.strong_count() > 0);
        let kept: usize = self.by_hash.values().filter_map(Weak::upgrade).map(|stored| stored.line.len()).sum();
        let line = redacted_line(config, limit.saturating_sub(kept)).unwrap_or_default();
        let stored = Arc::new(Stored { id: self.last_id, line });
        self.by_hash.insert(hash, Arc::downgrade(&stored));
        Some(stored)
    }
}

fn line_of(config: &Config) -> Vec<u8> {
    let mut line = Vec::new();
    Record::Config(config.clone()).write_line(&mut line);
    line.shrink_to_fit();
    line
}

/// `None` if it would have more than `room` bytes.
fn redacted_line(mut config: Config, room: usize) -> Option<Vec<u8>> {
    let of_parts = config.parts.values_mut().flat_map(|part| [&mut part.model, &mut part.lora]);
    let of_calls = config.calls.iter_mut().flatten().flat_map(|(_, kind)| [&mut kind.model, &mut kind.lora]);
    for text in [&mut config.model, &mut config.lora].into_iter().chain(of_parts).chain(of_calls).flatten() {
        *text = Text::from(without_secrets(text.to_value()));
    }
    Some(line_of(&config)).filter(|line| line.len() <= room)
}

/// Blanks the text in a config that may be a credential. No FLOP count depends on such text, and numbers stay.
pub fn without_secrets(mut config: Value) -> Value {
    fn redact(value: &mut Value, under_secret_key: bool) {
        match value {
            Value::String(text) if !text.is_empty() && (under_secret_key || is_secret(text)) => *text = REDACTED.into(),
            Value::Array(items) => items.iter_mut().for_each(|item| redact(item, under_secret_key)),
            Value::Object(members) => {
                members.iter_mut().for_each(|(key, value)| redact(value, under_secret_key || is_secret_key(key)));
            }
            _ => {}
        }
    }
    redact(&mut config, false);
    config
}

fn is_secret_key(key: &str) -> bool {
    let key = key.to_ascii_lowercase();
    ["token", "key", "key_id"].iter().any(|end| key.ends_with(end))
        || ["secret", "passw", "credential", "auth", "cookie"].iter().any(|word| key.contains(word))
}

/// Whether it holds a URL with a user or a query, or a token of the Hugging Face Hub.
fn is_secret(text: &str) -> bool {
    let grants_access = |url: &str| url.contains('?') || url.split('/').next().is_some_and(|host| host.contains('@'));
    let is_token = |rest: &str| rest.bytes().take(30).take_while(u8::is_ascii_alphanumeric).count() == 30;
    text.split("://").skip(1).any(grants_access) || text.match_indices("hf_").any(|(at, _)| is_token(&text[at + 3..]))
}
