//! The daemon's log: one line per window, and one per event that an operator would want to know.

use std::io::IsTerminal;
use std::sync::Arc;

use tracing::{debug, info, warn};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use super::stderr::Stderr;
use crate::hub::{Observer, Throttle};
use crate::ledger::{Event, RunInfo, Unavailable, Window};
use crate::report::{Detail, setup};
use crate::text::{Printable, grouped, percent};

/// Sends mfud's own lines to standard error. Those of libraries are left out: they may hold headers and keys.
pub fn init(level: tracing::Level) {
    let colour = std::io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let lines = tracing_subscriber::fmt::layer().with_writer(|| Stderr).with_ansi(colour).with_target(false);
    let ours = Targets::new().with_target(env!("CARGO_CRATE_NAME"), level);
    _ = tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(ours).try_init();
}

#[derive(Default)]
pub struct EventLogger {
    /// The ranks of a run arrive together and say much the same, which is logged once.
    introduced: Option<(Arc<str>, Vec<Unavailable>)>,
    rank_notices: Throttle,
}

impl Observer for EventLogger {
    fn event(&mut self, event: &Event) {
        match event {
            Event::Joined { run, rank, info, reasons } => {
                debug!("{}: rank {rank} joined", Printable(run));
                let introduction = Some((run.clone(), reasons.clone()));
                if self.introduced != introduction {
                    introduce(run, info, reasons);
                    self.introduced = introduction;
                }
            }
            Event::Window { window, .. } => info!("{}: {}", Printable(&window.run), describe(window)),
            Event::Regression { run, regression } => match regression.ended_step {
                None => warn!("{}: {}", Printable(run), regression.summary),
                Some(end) => {
                    let (began, end) = (grouped(regression.step), grouped(end));
                    let how = if regression.accepted { "accepted" } else { "over" };
                    info!("{}: the regression of step {began} is {how} at step {end}", Printable(run));
                }
            },
            Event::Stalled { run, rank, silent_seconds } if self.rank_notices.admits() => {
                warn!("{}: rank {rank} is stalled: no report for {silent_seconds:.0} s", Printable(run));
            }
            Event::Lost { run, rank } if self.rank_notices.admits() => {
                warn!("{}: rank {rank} is lost: it went without `bye`", Printable(run));
            }
            Event::Dismissed { notice, .. } => debug!("{}", Printable(&notice.message)),
            Event::Blamed { run, summary } if self.rank_notices.admits() => {
                warn!("{}: {}", Printable(run), Printable(summary))
            }
            Event::Ended { run, finished, failure } => {
                let why = failure.as_ref().map(|failure| format!(": {}", failure.summary)).unwrap_or_default();
                let how = if *finished { "finished" } else { "ended without finishing" };
                info!("{}: {how}{}", Printable(run), Printable(&why));
                self.introduced = None;
            }
            Event::Stalled { .. } | Event::Lost { .. } | Event::Blamed { .. } | Event::Superseded { .. } => {}
        }
    }
}

fn introduce(run: &str, info: &RunInfo, reasons: &[Unavailable]) {
    let run = Printable(run);
    let mut facts = setup(info, Detail::Full);
    facts.extend(info.simulated.then(|| "simulated".into()));
    info!("{run}: started: {}", Printable(&facts.join(", ")));
    for why in reasons {
        warn!("{run}: no MFU: {}", Printable(&why.detail));
    }
    if !info.config_defaults.is_empty() {
        info!("{run}: assumed of the model: {}", Printable(&info.config_defaults.join("; ")));
    }
    if !info.uncounted.is_empty() {
        warn!("{run}: not counted: {}", Printable(&info.uncounted.join("; ")));
    }
}

fn describe(window: &Window) -> String {
    let figures = &window.figures;
    let mut parts = vec![format!("step {}", grouped(window.step))];
    parts.push(match figures.mfu {
        Some(mfu) if window.implausible => format!("MFU {} (implausible)", percent(mfu)),
        Some(mfu) if window.mfu_exceeds_ofu == Some(true) => format!("MFU {} (suspect: above OFU)", percent(mfu)),
        Some(mfu) => format!("MFU {}", percent(mfu)),
        None => {
            let reasons: Vec<&str> = window.mfu_unavailable.iter().map(|why| why.reason.into()).collect();
            format!("no MFU ({})", reasons.join(", "))
        }
    });
    parts.extend(window.hardware.ofu.map(|ofu| format!("OFU {}", percent(ofu))));
    parts.extend(figures.flops_per_second_per_device.map(|flops| format!("{} TFLOP/s per device", tera(flops))));
    let tokens = figures.tokens_per_second_per_device;
    parts.extend(tokens.map(|tokens| format!("{} tokens/s per device", grouped(tokens.round() as u128))));
    parts.extend(figures.step_seconds.map(|seconds| format!("{seconds:.3} s per step")));
    if !window.missing_ranks.is_empty() {
        parts.push(format!("without ranks {:?}", window.missing_ranks));
    }
    parts.join(", ")
}

/// TFLOP/s, with enough digits for a CPU.
fn tera(flops: f64) -> String {
    let digits = if flops < 1e12 { 4 } else { 1 };
    format!("{:.digits$}", flops / 1e12)
}
