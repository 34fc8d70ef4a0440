//! Runs the hardware's samplers, and feeds their readings to the ledger.

use super::{Context, Service};

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
