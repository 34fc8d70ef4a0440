//! How long a run's untraced steps take, just before a trace and after it.

use std::collections::VecDeque;
use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::hub::Hub;
use crate::ledger::{Fraction, RunView, median};

/// The pace afterwards is that of at least this time and so many steps.
const LEAST_TIME: Duration = Duration::from_secs(3);
const LEAST_STEPS: f64 = 3.0;
const LAPS_KEPT: usize = 32;
pub const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Takes a lap at each look that finds new steps. Their median counts, so that one hiccup of the host does not.
#[derive(Default)]
pub struct Stopwatch {
    /// The run's seconds over its steps at the last look, summed over ranks.
    total: Fraction,
    laps: VecDeque<f64>,
}

impl Stopwatch {
    pub fn starting_at(view: &RunView) -> Stopwatch {
        Stopwatch { total: view.total.tally.step_seconds, laps: VecDeque::new() }
    }

    /// Its first lap is the last window, or without one all that the run has done.
    pub fn with_recent_steps(view: &RunView) -> Stopwatch {
        let recent = view.window.as_ref().map_or(&view.total.tally, |window| &window.tally);
        Stopwatch { laps: recent.step_seconds.value().into_iter().collect(), ..Stopwatch::starting_at(view) }
    }

    pub fn look(&mut self, view: &RunView) {
        let now = view.total.tally.step_seconds;
        let then = std::mem::replace(&mut self.total, now);
        self.laps.extend(Fraction { top: now.top - then.top, bottom: now.bottom - then.bottom }.value());
        if self.laps.len() > LAPS_KEPT {
            self.laps.pop_front();
        }
    }

    pub fn step_seconds(&self) -> Option<f64> {
        median(self.laps.iter().copied()).filter(|&seconds| seconds > 0.0)
    }
}

/// Watches the next steps. `None` if too few come, as when the run ends or evaluates.
pub async fn next_steps(hub: &Hub, run: &str, usual_seconds: f64) -> Option<f64> {
    let view = || hub.with_ledger(|ledger, now| ledger.run(now, run));
    let mut stopwatch = Stopwatch::starting_at(&view()?);
    let (began, steps_before) = (Instant::now(), stopwatch.total.bottom);
    let patience = 4.0 * (LEAST_TIME.as_secs_f64() + LEAST_STEPS * usual_seconds);
    while began.elapsed().as_secs_f64() < patience {
        sleep(LOOK_EVERY).await;
        let view = view().filter(|view| view.ended.is_none())?;
        stopwatch.look(&view);
        let steps = (stopwatch.total.bottom - steps_before) / view.ranks.len() as f64;
        if began.elapsed() >= LEAST_TIME && steps >= LEAST_STEPS {
            return stopwatch.step_seconds();
        }
    }
    None
}
