//! What one ledger saw of a run: one node's share, for as long as one daemon lived.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value;

use super::job::Job;
use super::run::Run;
use super::windows::WindowSums;
use crate::journal::{Origin, ReplayObserver};
use crate::json::Text;
use crate::ledger::{Event, Ledger, Regression, RunView};
use crate::protocol::Hello;
use crate::text::shortened;

const CONFIG_KEYS_KEPT: usize = 256;
const CONFIG_TEXT_BYTES: usize = 64;

pub struct Part {
    pub view: RunView,
    /// `None` for a training log.
    pub origin: Option<Origin>,
    /// When its last rank left, or its ledger's input ended.
    pub until: f64,
    pub history: PartHistory,
}

/// What a view does not hold.
#[derive(Default)]
pub struct PartHistory {
    pub since: f64,
    /// Where the first attempt began.
    pub first_step: u64,
    /// It took the name of another run.
    pub is_new: bool,
    pub attempts: BTreeSet<(u32, String)>,
    /// The plain values of the model's config and of its adapter's, for telling runs apart.
    pub config: BTreeMap<String, Value>,
    pub windows: Vec<WindowSums>,
    /// Each when it began, and again when it ended.
    pub regressions: Vec<Regression>,
}

impl Part {
    pub fn ranks(&self) -> impl Iterator<Item = u32> {
        self.view.ranks.iter().map(|rank| rank.rank)
    }

    pub fn shares_a_rank_with(&self, other: &Part) -> bool {
        self.ranks().any(|rank| other.view.ranks.binary_search_by_key(&rank, |view| view.rank).is_ok())
    }
}

#[derive(Default)]
struct Draft {
    history: PartHistory,
    /// Until a new attempt's first window: the latest step at which its warm-up ends.
    warm_from: Option<u64>,
    /// The time of the last window, if a rank has joined since then.
    rejoined_after: Option<f64>,
    /// The view when the run last ended, taken then because the ledger may forget it.
    last_view: Option<RunView>,
}

/// Gathers the parts of a replay.
#[derive(Default)]
pub struct Collector {
    /// Runs of any other name are passed over.
    only: Option<String>,
    drafts: BTreeMap<Arc<str>, Draft>,
    /// Runs that the current ledger forgot before their name came back, or because it did.
    forgotten: Vec<Draft>,
    /// The hello at hand begins a new run under an old name.
    superseding: bool,
    pub passed_over: BTreeSet<String>,
    pub parts: Vec<Part>,
}

impl Collector {
    pub fn only(run: Option<String>) -> Collector {
        Collector { only: run, ..Collector::default() }
    }

    pub fn into_runs(self) -> Vec<Run> {
        Job::group(self.parts).into_iter().filter_map(Run::of).collect()
    }

    fn edit(&mut self, run: &str, change: impl FnOnce(&mut Draft)) {
        if let Some(draft) = self.drafts.get_mut(run) {
            change(draft);
        }
    }
}

impl ReplayObserver for Collector {
    fn hello(&mut self, ledger: &Ledger, now: f64, hello: &Hello) {
        let name = hello.run.as_str();
        let had_ended = self.drafts.get(name).is_some_and(|draft| draft.last_view.is_some());
        if had_ended && ledger.run(now, name).is_none() {
            self.forgotten.extend(self.drafts.remove(name));
        }
    }

    fn joined(&mut self, now: f64, hello: &Hello) {
        let (name, is_new) = (hello.run.as_str(), std::mem::take(&mut self.superseding));
        if self.only.as_ref().is_some_and(|only| only != name) {
            self.passed_over.insert(name.into());
            return;
        }
        let draft = self.drafts.entry(name.into()).or_insert_with(|| Draft {
            history: PartHistory { since: now, first_step: hello.first_step, is_new, ..PartHistory::default() },
            ..Draft::default()
        });
        if hello.attempt.clone().is_none_or(|attempt| draft.history.attempts.insert((hello.rank, attempt))) {
            draft.warm_from = Some(hello.first_step + hello.warmup_steps);
        }
        if hello.model.is_some() || hello.lora.is_some() {
            let configs = [("model", &hello.model), ("lora", &hello.lora)].into_iter();
            draft.history.config = configs.flat_map(|(prefix, config)| plain_values(prefix, config)).collect();
        }
    }

    fn event(&mut self, ledger: &Ledger, now: f64, event: Event) {
        match event {
            Event::Joined { run, .. } => self.edit(&run, |draft| {
                draft.last_view = None;
                draft.rejoined_after = draft.history.windows.last().map(|window| window.time);
            }),
            Event::Window { window, .. } => self.edit(&window.run, |draft| {
                let cold = Some(window.step.saturating_sub(window.steps)) <= draft.warm_from.take();
                draft.history.windows.push(WindowSums { cold, ..WindowSums::of(&window, draft.rejoined_after.take()) });
            }),
            Event::Regression { run, regression } => {
                self.edit(&run, |draft| draft.history.regressions.push(regression))
            }
            Event::Superseded { run, view } => {
                self.superseding = true;
                self.forgotten
                    .extend(self.drafts.remove(&run).map(|draft| Draft { last_view: view.map(|view| *view), ..draft }));
            }
            Event::Ended { run, .. } => self.edit(&run, |draft| draft.last_view = ledger.run(now, &run)),
            _ => {}
        }
    }

    fn end(&mut self, ledger: &Ledger, now: f64, origin: Option<&Origin>) {
        let current = std::mem::take(&mut self.drafts).into_iter().map(|(name, mut draft)| {
            draft.last_view = ledger.run(now, &name).or(draft.last_view);
            draft
        });
        self.parts.extend(self.forgotten.drain(..).chain(current).filter_map(
            |Draft { mut history, last_view, .. }| {
                let view = last_view?;
                // One that was open before the journal begins has no event here.
                let open = view.regressions.last().filter(|open| open.ended_step.is_none());
                let is_listed = |open: &&Regression| {
                    history.regressions.iter().any(|it| (it.step, it.time) == (open.step, open.time))
                };
                history.regressions.extend(open.filter(|open| !is_listed(open)).cloned());
                Some(Part { until: view.ended.unwrap_or(now), view, origin: origin.cloned(), history })
            },
        ));
    }
}

/// A preset's name under `prefix`, or each number, flag and word of a config under `prefix.key`.
fn plain_values(prefix: &str, config: &Option<Text>) -> Vec<(String, Value)> {
    let Some(config) = config.as_ref().map(Text::to_value) else { return Vec::new() };
    let plain = |value: &Value| match value {
        Value::String(text) => Some(shortened(text, CONFIG_TEXT_BYTES).into()),
        Value::Null | Value::Array(_) | Value::Object(_) => None,
        other => Some(other.clone()),
    };
    let Some(fields) = config.as_object() else {
        return Vec::from_iter(plain(&config).map(|name| (prefix.into(), name)));
    };
    let fields = fields.iter().filter(|(key, _)| !key.starts_with('_') && *key != "model_type");
    let named = fields
        .filter_map(|(key, value)| Some((format!("{prefix}.{}", shortened(key, CONFIG_TEXT_BYTES)), plain(value)?)));
    named.take(CONFIG_KEYS_KEPT).collect()
}
