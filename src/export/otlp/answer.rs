//! What a receiver said of a request. The crates tell that only to their own log, so this listens to it.

use std::fmt;
use std::sync::Arc;

use parking_lot::Mutex;
use tracing::field::{Field, Visit};
use tracing::{Dispatch, Event, Subscriber};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const MAX_MESSAGE_CHARACTERS: usize = 300;
/// A message that shares this many bytes in a row with a secret is taken to repeat it.
const TELLING_BYTES: usize = 6;

#[derive(Default)]
pub struct Answer {
    /// Points that were refused in a partial success.
    pub rejected: u64,
    message: String,
}

impl Answer {
    /// `failure` with the receiver's message, unless that repeats a secret: some receivers echo the request's headers.
    pub fn explain(&self, failure: &str, secrets: &[String]) -> String {
        let message: String = self.message.trim().chars().take(MAX_MESSAGE_CHARACTERS).collect();
        let repeats = |secret: &String| {
            let mut pieces = secret.as_bytes().windows(secret.len().clamp(1, TELLING_BYTES));
            pieces.any(|piece| memchr::memmem::find(message.as_bytes(), piece).is_some())
        };
        match message.as_str() {
            "" => failure.to_owned(),
            _ if secrets.iter().any(repeats) => format!("{failure} (its message is withheld, as it may hold a key)"),
            _ => format!("{failure}: {message}"),
        }
    }
}

impl Visit for Answer {
    fn record_i64(&mut self, field: &Field, value: i64) {
        if field.name() == "rejected_data_points" {
            self.rejected = value.try_into().unwrap_or(0);
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "error_message" | "grpc_message" => self.message = value.to_owned(),
            // The body is given as a literal of bytes, b"…".
            "response_body" => self.message = value.trim_start_matches('b').trim_matches('"').to_owned(),
            _ => {}
        }
    }

    fn record_debug(&mut self, _: &Field, _: &dyn fmt::Debug) {}
}

/// Keeps the answer to a request that runs under its [`Listener::dispatch`].
#[derive(Clone, Default)]
pub struct Listener(Arc<Mutex<Answer>>);

impl Listener {
    pub fn dispatch(&self) -> Dispatch {
        tracing_subscriber::registry().with(self.clone()).into()
    }

    pub fn take(&self) -> Answer {
        std::mem::take(&mut self.0.lock())
    }
}

impl<S: Subscriber> Layer<S> for Listener {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().target() == "opentelemetry-otlp" {
            event.record(&mut *self.0.lock());
        }
    }
}
