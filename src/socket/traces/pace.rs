//! How long a run's untraced steps take, just before a trace and after it.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::hub::Hub;
use crate::ledger::{Fraction, RunView};

/// The pace afterwards is that of at least this time and so many steps.
const LEAST_TIME: Duration = Duration::from_secs(3);
const LEAST_STEPS: f64 = 3.0;
const LOOK_EVERY: Duration = Duration::from_millis(250);

/// Measures from its start. Both fractions are seconds over steps, summed over ranks.
pub struct Stopwatch {
    total_at_start: Fraction,
    earlier: Fraction,
}

impl Stopwatch {
    /// Counts in the last window, or without one all that the run has done.
    pub fn with_recent_steps(view: &RunView) -> Stopwatch {
        let total_at_start = view.total.tally.step_seconds;
        Stopwatch { total_at_start, earlier: view.window.as_ref().map_or(total_at_start, |it| it.tally.step_seconds) }
    }

    pub fn read(&self, view: &RunView) -> Fraction {
        let (now, then) = (view.total.tally.step_seconds, self.total_at_start);
        Fraction::sum([self.earlier, Fraction { top: now.top - then.top, bottom: now.bottom - then.bottom }])
    }
}

/// Watches the next steps. `None` if too few come, as when the run ends or evaluates.
pub async fn next_steps(hub: &Hub, run: &str, usual_seconds: f64) -> Option<f64> {
    let view = || hub.with_ledger(|ledger, now| ledger.run(now, run));
    let stopwatch = Stopwatch { total_at_start: view()?.total.tally.step_seconds, earlier: Fraction::default() };
    let (began, patience) = (Instant::now(), 4.0 * LEAST_TIME.as_secs_f64() + 4.0 * LEAST_STEPS * usual_seconds);
    while began.elapsed().as_secs_f64() < patience {
        sleep(LOOK_EVERY).await;
        let view = view().filter(|view| view.ended.is_none())?;
        let pace = stopwatch.read(&view);
        if began.elapsed() >= LEAST_TIME && pace.bottom >= LEAST_STEPS * view.ranks.len() as f64 {
            return pace.value();
        }
    }
    None
}
