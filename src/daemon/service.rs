//! The optional parts of the daemon, each on threads of its own.

use std::time::{Duration, Instant};

use super::Hub;
use crate::config::{self, Config, Flags};
use crate::{export, ingest, journal};

/// Starts a service, or returns `None` where the settings do not ask for it. It must not wait for a peer or a driver.
type Start = fn(&Context) -> anyhow::Result<Option<Service>>;

/// Started first and stopped last, so that they see every input.
pub const SINKS: &[Start] = &[journal::start, export::otlp::start, export::wandb::start];
pub const SOURCES: &[Start] = &[config::reload::start, super::samplers::start, ingest::logs::start];

pub struct Context<'a> {
    pub config: &'a Config,
    /// For loading the settings again.
    pub flags: &'a Flags,
    pub hub: &'a Hub,
}

pub struct Service {
    stop: Box<dyn FnOnce(Instant) + Send>,
}

impl Service {
    /// `stop` flushes and ends the service. It runs on a thread of its own, and is abandoned at the deadline it is given.
    pub fn new(stop: impl FnOnce(Instant) + Send + 'static) -> Service {
        Service { stop: Box::new(stop) }
    }
}

pub fn start(starts: &[Start], context: &Context) -> anyhow::Result<Vec<Service>> {
    starts.iter().filter_map(|start| start(context).transpose()).collect()
}

/// Stops the services side by side, so that one that hangs takes no time from the others.
pub async fn stop(services: Vec<Service>, patience: Duration) {
    /// For a service that gives up at the deadline to say so.
    const GRACE: Duration = Duration::from_millis(200);
    let deadline = Instant::now() + patience;
    let (running, mut all_stopped) = tokio::sync::mpsc::channel::<()>(1);
    for service in services {
        let running = running.clone();
        _ = std::thread::Builder::new().spawn(move || {
            (service.stop)(deadline);
            drop(running);
        });
    }
    drop(running);
    _ = tokio::time::timeout(patience + GRACE, all_stopped.recv()).await;
}
