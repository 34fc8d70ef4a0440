//! Applies edits of the config file and the model file.

use crate::daemon::{Context, Service};

pub fn start(_: &Context) -> anyhow::Result<Option<Service>> {
    Ok(None)
}
