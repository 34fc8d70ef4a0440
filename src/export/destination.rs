//! What the sinks that push have in common: their variables, their URLs, and how they speak of failure.

use anyhow::{Context, ensure};
use reqwest::Url;
use tokio::runtime::Handle;

use crate::hub::Health;

/// An empty variable counts as unset. Space around a value is dropped: a Secret made with `echo` ends in a newline.
pub fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    Some(value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

/// No error quotes the text, since a URL may hold a secret.
pub fn parse_url(text: &str) -> anyhow::Result<Url> {
    let url = Url::parse(text).ok().filter(|url| matches!(url.scheme(), "http" | "https"));
    let url = url.context("expected a URL that begins with http:// or https://")?;
    ensure!(url.username().is_empty() && url.password().is_none(), "the URL must not hold a user or a password");
    Ok(url)
}

/// The part of a URL that is safe to log.
pub fn origin(url: &Url) -> String {
    url.origin().ascii_serialization()
}

/// A runtime on a thread of its own, for as long as the process lives, so that a sink's work never delays ingest.
pub fn spawn_runtime(name: &str) -> std::io::Result<Handle> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let handle = runtime.handle().clone();
    std::thread::Builder::new().name(name.into()).spawn(move || runtime.block_on(std::future::pending::<()>()))?;
    Ok(handle)
}

/// Why a request got no answer. It leaves out the URL, which may hold a secret.
pub fn cause(error: reqwest::Error) -> String {
    crate::text::root_cause(error.without_url())
}

/// A sink that cannot be set up stays down, and the daemon goes on: a pod's trainer may be waiting for it.
pub fn give_up(health: &Health, sink: &'static str, error: &anyhow::Error) {
    health.note_export(sink, false);
    tracing::error!("{sink}: {}; nothing is exported there", crate::text::Printable(&format!("{error:#}")));
}
