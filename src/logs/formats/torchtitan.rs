//! torchtitan: `step: 10  loss:  8.5000  memory: 51.20GiB(64.72%)  tps: 8,192  tflops: 409.60  mfu: 41.42%`.

use super::fields::{amount, clock, count, stated};
use super::{Format, Numbering, Parser};
use crate::logs::entry::{Entry, Fact, Pace, Progress};
use crate::peak::Precision;

pub const FORMAT: Format =
    Format { name: "torchtitan", numbering: Numbering::AlwaysLogsStepOne, warmup_steps: 1, every_rank_logs: true };

pub fn parser() -> Box<dyn Parser> {
    Box::<Torchtitan>::default()
}

const SETTINGS: [(&str, Fact); 2] = [(", global batch size", Fact::Batch), (", sequence length", Fact::SeqLen)];

#[derive(Default)]
struct Torchtitan {
    /// The latest line of training, until a validation follows it.
    trained: Option<Progress>,
    validated_step: Option<u64>,
}

impl Parser for Torchtitan {
    fn line(&mut self, line: &str, entries: &mut Vec<Entry>) {
        entries.extend(stated(line, &SETTINGS));
        if line.contains("validate step:") {
            entries.extend(self.validation(line).map(|seconds| Entry::Paused("eval", seconds)));
        } else if let Some(progress) = progress(line) {
            self.trained = Some(progress);
            entries.push(Entry::Progress(progress));
        } else if let Some(step) = first_step(line) {
            *self = Torchtitan::default();
            entries.push(Entry::Start(Some(step.saturating_sub(1))));
        } else if line.contains("Training completed") {
            entries.push(Entry::End);
        } else if line.contains("Starting job:") {
            entries.push(Entry::Precision(None));
        } else if line.contains("Swapped to Float8Linear")
            || line.contains("Float8 ") && line.contains("training active")
        {
            entries.push(Entry::Precision(Some(Precision::Fp8)));
        }
    }
}

impl Torchtitan {
    /// How long a validation took, if it began at a logged step and no other rank has told of it.
    fn validation(&mut self, line: &str) -> Option<f64> {
        let step = count(line, "validate step:", " ")?;
        let trained = self.trained.take().filter(|trained| trained.step == step)?;
        let is_new = self.validated_step.replace(step) != Some(step);
        Some(clock(line)? - trained.clock?).filter(|&seconds| is_new && seconds > 0.0)
    }
}

fn progress(line: &str) -> Option<Progress> {
    // Until late 2024 the same rate was called `wps`.
    let rate = amount(line, " tps:", " ").or_else(|| amount(line, " wps:", " "));
    let rate = rate.filter(|_| line.contains(" loss:") && line.contains(" memory:"))?;
    let (step, pace) = (count(line, "step:", " ")?, Pace::TokensPerSecondPerDevice(rate));
    Some(Progress { measured: None, clock: clock(line), ..Progress::of_one_step(step, pace) })
}

fn first_step(line: &str) -> Option<u64> {
    let rest = line.split_once("Training starts at step ")?.1;
    rest.split_once(|c: char| !c.is_ascii_digit())?.0.parse().ok()
}
