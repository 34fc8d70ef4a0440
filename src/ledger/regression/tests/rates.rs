//! How often the detector is right, over Gaussian noise. A window is one span here.

use rand::RngExt;
use rand::rngs::StdRng;
use rand_distr::StandardNormal;

use super::holds_for_seeds;
use crate::ledger::regression::{Detector, Rules, Span};

const HEALTHY: usize = 100;

/// A run at 40% whose windows scatter by `noise` of that, each correlated with the one before.
struct Run {
    detector: Detector,
    random: StdRng,
    noise: f64,
    correlation: f64,
    deviation: f64,
}

impl Run {
    /// Feeds a window at `level` of the healthy MFU, and returns whether a regression is open.
    fn window(&mut self, level: f64) -> bool {
        let fresh: f64 = self.random.sample(StandardNormal);
        self.deviation = self.correlation * self.deviation + (1.0 - self.correlation.powi(2)).sqrt() * fresh;
        let mfu = 0.4 * (level + self.noise * self.deviation);
        self.detector.take(Span { mfu, with_padding: mfu, seconds: 16.0 / mfu, ..Span::default() }, Rules::default());
        self.detector.record.open().is_some()
    }

    fn stays_quiet(&mut self, windows: usize) -> bool {
        (0..windows).all(|_| !self.window(1.0))
    }

    fn flags(&mut self, drop: f64) -> bool {
        self.stays_quiet(HEALTHY) && (0..5).any(|_| self.window(1.0 - drop))
    }
}

#[track_caller]
fn holds(claim: &str, noise: f64, correlation: f64, trial: impl Fn(&mut Run) -> bool) {
    holds_for_seeds(&format!("noise {noise}, correlation {correlation}: {claim}"), 95, |random| {
        trial(&mut Run { detector: Detector::default(), random, noise, correlation, deviation: 0.0 })
    });
}

#[test]
fn a_small_drop_in_a_quiet_run_is_flagged_and_cleared() {
    holds("a 5% drop is flagged within 5 windows, stays, and is cleared within 5 of recovery", 0.01, 0.0, |run| {
        run.flags(0.05) && (0..300).all(|_| run.window(0.95)) && (0..5).any(|_| !run.window(1.0)) && run.stays_quiet(50)
    });
}

#[test]
fn a_slow_slide_is_not_absorbed() {
    holds("a 10% slide over 500 windows is flagged before it ends", 0.01, 0.0, |run| {
        run.stays_quiet(HEALTHY) && (0..500).any(|i| run.window(1.0 - 0.1 * f64::from(i) / 500.0))
    });
}

#[test]
fn single_slow_windows_raise_no_alarm() {
    holds("10,000 windows, one in 50 of them 30% slower, raise no alarm", 0.01, 0.0, |run| {
        (0..10_000).all(|_| {
            let slow = run.random.random_ratio(1, 50);
            !run.window(if slow { 0.7 } else { 1.0 })
        })
    });
}

#[test]
fn a_noisy_run_needs_a_larger_drop() {
    holds("a 20% drop is flagged within 5 windows", 0.05, 0.0, |run| run.flags(0.2));
    holds("2,000 healthy windows raise no alarm", 0.05, 0.0, |run| run.stays_quiet(2000));
}

#[test]
fn correlated_noise_is_allowed_for() {
    holds("a 15% drop is flagged within 5 windows", 0.02, 0.5, |run| run.flags(0.15));
    holds("2,000 healthy windows raise no alarm", 0.02, 0.5, |run| run.stays_quiet(2000));
}

#[test]
fn a_lasting_gain_becomes_the_baseline() {
    holds("after a 10% gain that lasts 100 windows, losing it is flagged within 5", 0.01, 0.0, |run| {
        run.stays_quiet(300) && (0..100).all(|_| !run.window(1.1)) && (0..5).any(|_| run.window(1.0))
    });
}
