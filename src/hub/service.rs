//! A running source or sink. Each has threads of its own, and a `start` that waits for no peer and no driver.

use std::time::{Duration, Instant};

pub struct Service {
    stop: Box<dyn FnOnce(Instant) + Send>,
}

impl Service {
    /// `stop` flushes and ends the service. It runs on a thread of its own, and is abandoned at the deadline it is given.
    pub fn new(stop: impl FnOnce(Instant) + Send + 'static) -> Service {
        Service { stop: Box::new(stop) }
    }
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
