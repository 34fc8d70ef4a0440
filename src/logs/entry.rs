//! What a log says, in terms that all formats share.

use crate::protocol::HiddenPauses;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Entry {
    /// Training begins, after so many steps of earlier attempts if the log says how many.
    Start(Option<u64>),
    Progress(Progress),
    /// A pause begins now.
    Pausing(&'static str),
    /// A pause of so many seconds is over.
    Paused(&'static str, f64),
    /// A pause has come that the trainer's timer does not stop for. It affects the times of so many steps from here.
    Interruption(u64),
    /// Training is complete.
    End,
    /// The step just logged was the last, unless the very next one follows.
    LikelyEnd,
    /// Something that the user should know about this log.
    Note(&'static str),
}

/// A logged step. Its pace and batch stand for every step since the line before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Progress {
    /// In the trainer's numbering.
    pub step: u64,
    /// How many steps the line measured, where it can tell without another line.
    pub measured: Option<u64>,
    pub pace: Pace,
    pub batch: Option<BatchSize>,
    /// The line's timestamp, in seconds.
    pub clock: Option<f64>,
    /// Where any pauses since the line before would be, if nothing in the log can show them.
    pub hidden: Option<HiddenPauses>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pace {
    StepSeconds(f64),
    SequencesPerSecond(f64),
    TokensPerSecond(f64),
    TokensPerSecondPerDevice(f64),
}

/// The work of one step, over all devices.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum BatchSize {
    Sequences(f64),
    Tokens(f64),
}

/// The pause for time outside training of which a log does not say how much went to what.
pub const UNTIMED: &str = "untimed";

impl Progress {
    /// A line about the latest step alone.
    pub fn of_one_step(step: u64, pace: Pace) -> Progress {
        Progress { step, measured: Some(1), pace, batch: None, clock: None, hidden: None }
    }
}

/// Whether a trainer logged `step` for being its first, judging by the next step that it logged: the others are
/// multiples of the logging interval, and a gap of 9 or 99 steps is the rest of an interval, not a whole one.
pub fn is_out_of_turn(step: u64, next: u64) -> bool {
    let gap = next.saturating_sub(step);
    gap > 0 && (step == 1 || !step.is_multiple_of(gap) || gap % 10 == 9)
}
