//! Limits the rate of log lines that input can cause.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

/// Lets a burst of lines through, and then one a second.
#[derive(Default)]
pub struct Throttle {
    /// When the lines admitted so far will have been paid for.
    paid_until: Mutex<Option<Instant>>,
}

impl Throttle {
    const PER_LINE: Duration = Duration::from_secs(1);
    const BURST: u32 = 10;

    pub fn admits(&self) -> bool {
        let now = Instant::now();
        let mut paid_until = self.paid_until.lock();
        let start = paid_until.map_or(now, |paid| paid.max(now));
        let admitted = start < now + Self::PER_LINE * Self::BURST;
        if admitted {
            *paid_until = Some(start + Self::PER_LINE);
        }
        admitted
    }
}
