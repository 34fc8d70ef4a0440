//! Metrics to an OpenTelemetry collector.

use crate::daemon::{Context, Service};

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
