//! What a log says, in terms that all formats share.

use std::borrow::Cow;

use crate::peak::Precision;
use crate::protocol::HiddenPauses;

pub type Note = Cow<'static, str>;

#[derive(Clone, Debug, PartialEq)]
pub enum Entry {
    /// Training begins, after so many steps of earlier attempts if the log says how many.
    Start(Option<u64>),
    Progress(Progress),
    /// A step was logged, whether or not it can be timed yet.
    Seen(u64),
    /// One of the settings that a job prints when it starts.
    Stated(Fact, u64),
    /// The format of the matrix products, as far as the settings have told it. A later setting overrides an earlier one.
    Precision(Option<Precision>),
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
    Note(Note),
    /// What the user should know if no step is found in it.
    Hint(Note),
}

impl Entry {
    pub fn is_step(&self) -> bool {
        matches!(self, Entry::Progress(_) | Entry::Seen(_))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fact {
    Devices,
    /// The most tokens that a sequence holds.
    SeqLen,
    /// Sequences in a step, over all devices.
    Batch,
    Layers,
    Width,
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
    /// The tokens in a sequence.
    pub length: Option<f64>,
    /// The tokens and padding of a step on one device, where `batch` counts real tokens.
    pub slots_per_device: Option<f64>,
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
    /// With padding, so the flags come first.
    SlotsPerDevice(f64),
}

/// The pause for time outside training of which a log does not say how much went to what.
pub const UNTIMED: &str = "untimed";

impl Progress {
    /// A line about the latest step alone.
    pub fn of_one_step(step: u64, pace: Pace) -> Progress {
        Progress {
            step,
            measured: Some(1),
            pace,
            batch: None,
            length: None,
            slots_per_device: None,
            clock: None,
            hidden: None,
        }
    }
}

/// Whether a trainer logged `step` for being its first, judging by the next step that it logged: the others are
/// multiples of the logging interval, and a gap of 9 or 99 steps is the rest of an interval, not a whole one.
pub fn is_out_of_turn(step: u64, next: u64) -> bool {
    let gap = next.saturating_sub(step);
    gap > 0 && (step == 1 || !step.is_multiple_of(gap) || gap % 10 == 9)
}
