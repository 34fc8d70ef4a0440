//! MaxText: `completed step: 3, seconds: 2.000, …, total_weights: 131072, loss: 9.000`.

use super::fields::{amount, clock, count, stated};
use super::last_step::LastStep;
use super::{Format, Numbering, Parser};
use crate::logs::entry::{BatchSize, Entry, Fact, Pace, Progress};
use crate::peak::Precision;

pub const FORMAT: Format = Format {
    name: "MaxText",
    numbering: Numbering::FromZero,
    // Dispatch is asynchronous, so the host takes this long to fall into step with the devices.
    warmup_steps: 3,
    every_rank_logs: true,
};

pub fn parser() -> Box<dyn Parser> {
    Box::<MaxText>::default()
}

/// What its versions log about evaluation and saving.
const PAUSES: [&str; 7] = [
    "Starting eval after",
    "Completed eval",
    "average loss after",
    "to finish before checkpoint",
    "Started an asynchronous checkpoint save",
    "Saved a checkpoint",
    "saved a checkpoint",
];
/// Lines lag a step, so a pause after step N may be logged before step N − 1 is. The host waits for the devices there:
/// step N + 1 is timed as the pause and two steps, and step N + 2 as none.
const AFFECTED_STEPS: u64 = 4;
const SETTINGS: [(&str, Fact); 4] = [
    ("Num_devices:", Fact::Devices),
    ("Config param max_target_length:", Fact::SeqLen),
    ("Config param num_decoder_layers:", Fact::Layers),
    ("Config param emb_dim:", Fact::Width),
];
/// `seconds` has three decimals, so it is exact enough to tell a step's size from here on.
const EXACT_SECONDS: f64 = 0.25;

const ANSWERS: &str = "this job has a loss on its answers alone, so total_weights leaves out the prompts and is not \
    used: tokens are --global-batch-size times --seq-len, or else all slots, and MFU is too high if those hold \
    padding; under DPO, chosen and rejected are a sequence each";

/// What `total_weights` counts is the tokens that have a loss.
#[derive(Clone, Copy, Default)]
struct Loss {
    sft: bool,
    completion_only: bool,
    dpo: bool,
}

#[derive(Default)]
struct MaxText {
    loss: Loss,
    /// The slots of a step on one device, and the seconds of the line that told them.
    slots: Option<(f64, f64)>,
    last_step: LastStep,
    /// `None` while no step was logged and no checkpoint restored since the start.
    highest_step: Option<u64>,
    /// The job has reached `last_step` or was stopped, so that says nothing about a job that resumes it.
    is_ending: bool,
}

impl Parser for MaxText {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        if let Some(progress) = self.progress(line, entries) {
            self.highest_step = self.highest_step.max(Some(progress.step));
            entries.push(Entry::Progress(progress));
            if let Some(end) = self.last_step.end_after(progress.step) {
                self.is_ending = true;
                entries.push(end);
            }
        } else if PAUSES.iter().any(|sign| line.contains(sign)) {
            entries.push(Entry::Interruption(AFFECTED_STEPS));
        } else if let Some(steps) = count(line, "Config param steps:", " ") {
            *self = MaxText { last_step: LastStep::of(Some(steps)), loss: self.loss, ..MaxText::default() };
            entries.push(Entry::Start(None));
        } else if line.contains("restoring from this run's directory") {
            let last_step = if self.is_ending { LastStep::default() } else { self.last_step.resumed() };
            *self = MaxText { last_step, highest_step: Some(0), is_ending: false, ..*self };
            entries.push(Entry::Start(None));
        } else if line.contains("Training stopped:") {
            // The line that lags is still to come.
            (self.last_step, self.is_ending) = (LastStep::at(self.highest_step.map(|step| step + 1)), true);
        } else {
            entries.extend(stated(line, &SETTINGS));
            match line.split_once("Config param ").and_then(|(_, setting)| setting.trim_end().split_once(": ")) {
                Some(("use_sft", value)) => self.loss.sft = value.starts_with("True"),
                Some(("use_dpo", value)) => self.loss.dpo = value.starts_with("True"),
                Some(("sft_train_on_completion_only", value)) => self.loss.completion_only = value.starts_with("True"),
                // Products of float32 arrays may run in a narrower format, so that type tells nothing.
                Some(("dtype", value)) => {
                    entries.push(Entry::Precision(value.parse().ok().filter(|&it| it != Precision::Fp32)));
                }
                Some(("quantization", value)) => entries.extend(quantization(&value.to_ascii_lowercase())),
                _ => {}
            }
        }
    }
}

/// It is printed after `dtype`, and overrides that unless it is off.
fn quantization(name: &str) -> Option<Entry> {
    (!name.ends_with("none")).then(|| Entry::Precision(name.contains("fp8").then_some(Precision::Fp8)))
}

impl MaxText {
    fn progress(&mut self, line: &str, entries: &mut Vec<Entry>) -> Option<Progress> {
        let (step, seconds) = (count(line, "completed step:", ",")?, amount(line, " seconds:", ", ")?);
        let progress = Progress { clock: clock(line), ..Progress::of_one_step(step, Pace::StepSeconds(seconds)) };
        let rate = amount(line, "Tokens/s/device:", ", ");
        if let Some(rate) = rate.filter(|_| self.slots.is_none_or(|(_, best)| seconds >= best.min(EXACT_SECONDS))) {
            self.slots = Some(((rate * seconds).round(), seconds)).filter(|&(slots, _)| slots < u32::MAX.into());
        }
        let slots_per_device = rate.and(self.slots).map(|(slots, _)| slots).filter(|&slots| slots > 0.0);
        if self.loss.dpo || self.loss.sft && self.loss.completion_only {
            entries.push(Entry::Note(ANSWERS.into()));
            // The rate counts a pair as one sequence.
            let sequences = if self.loss.dpo { 2.0 } else { 1.0 };
            let batch = slots_per_device.map(|slots| BatchSize::SlotsPerDevice(sequences * slots));
            return Some(Progress { batch, ..progress });
        }
        let batch = amount(line, "total_weights:", ", ").map(BatchSize::Tokens);
        Some(Progress { batch, slots_per_device, ..progress })
    }
}
