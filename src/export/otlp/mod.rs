//! Metrics to an OpenTelemetry collector.
//!
//! There is no queue: each export reads the status as it is then, so one that fails is made good by the next.

mod answer;
mod instruments;
mod resource;
mod settings;
mod transport;

use std::collections::HashMap;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::Instant;

use instruments::Instruments;
use settings::Settings;
use tracing::{info, warn};
use transport::{Failure, Transport};

use super::{catalog, destination};
use crate::hub::{Hub, Service};
use crate::text::Printable;

const SINK: &str = "otlp";

/// Its settings are the standard `OTEL_*` variables. `port` is that of `--listen`, which tells a host's daemons apart.
pub fn start(port: u16, hub: &Hub) -> anyhow::Result<Option<Service>> {
    let hub = hub.clone();
    let mut warnings = Vec::new();
    let settings = Settings::from_environment(&mut warnings);
    warnings.iter().for_each(|warning| warn!("{warning}"));
    let Ok(Some(settings)) = settings.inspect_err(|error| destination::give_up(hub.health(), SINK, error)) else {
        return Ok(None);
    };
    hub.health().add_sink(SINK);
    let (stop, stopped) = mpsc::channel();
    let (done, finished) = mpsc::channel::<()>();
    std::thread::Builder::new().name(SINK.into()).spawn(move || {
        match Transport::new(&settings) {
            Ok(transport) => {
                let instruments = Instruments::new(transport.clone(), resource::describe(port));
                Pusher { hub, settings, transport, instruments }.run(&stopped);
            }
            Err(error) => destination::give_up(hub.health(), SINK, &error),
        }
        drop(done);
    })?;
    Ok(Some(Service::new(move |deadline| {
        _ = stop.send(());
        let patience = deadline.saturating_duration_since(Instant::now());
        if finished.recv_timeout(patience) == Err(RecvTimeoutError::Timeout) {
            warn!("{SINK}: the last export did not finish in time");
        }
    })))
}

/// Where metrics would go, if anywhere. Nothing is contacted.
pub fn check(warnings: &mut Vec<String>) -> anyhow::Result<Option<String>> {
    let Some(settings) = Settings::from_environment(warnings)? else { return Ok(None) };
    Transport::new(&settings)?;
    Ok(Some(settings.to_string()))
}

struct Pusher {
    hub: Hub,
    settings: Settings,
    transport: Transport,
    instruments: Instruments,
}

impl Pusher {
    fn run(mut self, stopped: &Receiver<()>) {
        info!("{SINK}: exporting to {}", self.settings);
        let mut began = Instant::now();
        loop {
            let wake = stopped.recv_timeout(self.settings.interval.saturating_sub(began.elapsed()));
            began = Instant::now();
            self.export(began);
            if wake != Err(RecvTimeoutError::Timeout) {
                return;
            }
        }
    }

    /// Sends every series, in as many requests as that takes. After one fails whole, the rest are dropped untried.
    fn export(&mut self, began: Instant) {
        let status = self.hub.status();
        let (mut outcome, mut rejection, mut dropped) = (Ok(()), Ok(()), 0);
        let mut send = |instruments: &mut Instruments| {
            let points = instruments.staged();
            if outcome.is_ok() && began.elapsed() > self.settings.export_timeout {
                outcome = Err("the export took longer than OTEL_METRIC_EXPORT_TIMEOUT".into());
            }
            if outcome.is_ok() {
                instruments.collect();
                match self.transport.take_outcome() {
                    Ok(()) => {}
                    Err(Failure::Whole(reason)) => outcome = Err(reason),
                    Err(Failure::Partial { rejected, reason }) => {
                        dropped += rejected.min(points as u64);
                        rejection = Err(reason);
                    }
                }
            }
            instruments.clear();
            dropped += if outcome.is_err() { points as u64 } else { 0 };
        };
        let beginnings: HashMap<&str, _> = status.runs.iter().map(|run| (&*run.run, run.began)).collect();
        for metric in catalog::metrics() {
            metric.collect(&status, |labels, value| {
                if self.instruments.staged() == instruments::BATCH {
                    send(&mut self.instruments);
                }
                let run = labels.first().filter(|_| metric.labels().first() == Some(&"run"));
                self.instruments.stage(metric, labels, run.and_then(|run| *beginnings.get(run)?), value);
            });
        }
        send(&mut self.instruments);
        self.instruments.finish_export();
        self.hub.health().note_dropped(SINK, dropped);
        self.report(outcome.and(rejection));
    }

    /// Logs only a change, so that an outage takes two lines.
    fn report(&self, outcome: Result<(), String>) {
        if self.hub.health().note_export(SINK, outcome.is_ok()) {
            let place = destination::origin(&self.settings.endpoint);
            match outcome {
                Ok(()) => info!("{SINK}: {place} takes metrics again"),
                Err(failure) => {
                    warn!("{SINK}: cannot export to {place}: {}", Printable(&self.transport.explain(failure)))
                }
            }
        }
    }
}
