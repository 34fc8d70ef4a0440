//! What the calls of a rank's models cost: by a config where a recording confirms it, else by the recording.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use strum::IntoStaticStr;

use super::pricer::{Count, Counted, Pricer};
use super::pricing::{Caveats, Flops};
use super::recording::{amount, is_pair, with_padding};
use super::tally::ratio;
use super::unavailable::{Assumption, Assumptions, Reason, Unavailable};
use crate::model::{Cost, Load, Recompute};
use crate::protocol::{CallCounts, CallKind, Hello, Recorded, Unit};

/// A config's count is confirmed by a recording that is within this share of it.
const AGREEMENT: f64 = 0.01;
/// To recompute under LoRA, PEFT has the first layer's input take a gradient that nothing needs. This allows for it.
const IDLE_GRADIENT: f64 = 0.02;
/// Work that cannot be priced exactly becomes an assumption beyond this share.
const NOTABLE: f64 = 0.03;
/// A recording of a model with an adapter has missed the frozen weights if it shows less than this share of the config.
const LEAST_SEEN: f64 = 1.0 / 3.0;
const UNSEEN_ATTENTION: &str = "any attention in a kernel of its own, since the recording shows none";

/// How a config's count compares with a recording. Of several models', the last in this order is shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, IntoStaticStr)]
#[serde(into = "&str")]
#[strum(serialize_all = "snake_case")]
pub enum FlopsCheck {
    Agrees,
    Differs,
    Unchecked,
}

#[derive(Clone, Debug)]
pub struct CallPrices {
    kinds: BTreeMap<String, Kind>,
    /// This rank's part of a config's count. A recording shows the rank's own work already.
    share: f64,
}

#[derive(Clone, Debug)]
struct Kind {
    /// Without its config, which `count` stands for.
    described: CallKind,
    count: Option<Count>,
    /// `None` without a config that can be counted.
    check: Option<FlopsCheck>,
    /// Why its recording is set aside.
    doubt: Option<&'static str>,
}

impl CallPrices {
    pub fn new(hello: &Hello, pricer: &Pricer) -> Option<CallPrices> {
        let kinds = hello.calls.as_ref().filter(|_| hello.flops_per_token.is_none())?.iter();
        let kinds = kinds.map(|(id, described)| (id.clone(), Kind::new(described, hello, pricer)));
        Some(CallPrices { kinds: kinds.collect(), share: hello.share() })
    }

    /// Whether all these calls can be priced for good, with no description or recording still to come.
    pub fn knows(&self, calls: &BTreeMap<String, CallCounts>) -> bool {
        calls.keys().all(|id| self.kinds.get(id).is_some_and(Kind::is_settled))
    }

    pub fn check(&self) -> Option<FlopsCheck> {
        self.settled().filter_map(|kind| kind.check).max()
    }

    pub fn uses_a_recording(&self) -> bool {
        self.kinds
            .values()
            .any(|kind| kind.uses_recording() && kind.described.recorded.iter().any(|it| !it.rates.is_empty()))
    }

    fn settled(&self) -> impl Iterator<Item = &Kind> {
        self.kinds.values().filter(|kind| kind.is_settled())
    }

    pub fn terms(&self) -> usize {
        self.kinds.values().filter_map(Kind::counted).map(|counted| counted.cost.terms()).max().unwrap_or(0)
    }

    /// `None` until the first recording is counted, or has failed.
    pub fn caveats(&self) -> Option<Caveats> {
        let mut all = Caveats::default();
        self.settled().for_each(|kind| all.add(&kind.caveats()));
        self.settled().next().map(|_| all)
    }

    /// Why configs stand unchecked, for each model that has no recording to go by.
    pub fn unrecorded(&self) -> Vec<String> {
        let reasons = self.kinds.values().filter_map(|Kind { described, doubt, .. }| {
            let why = if described.recorded.is_empty() { described.unrecorded.as_deref() } else { *doubt };
            Some(format!("{}: {}", described.name, why?))
        });
        reasons.collect::<BTreeSet<_>>().into_iter().collect()
    }

    pub fn flops(&self, calls: &BTreeMap<String, CallCounts>, assumed: &mut Assumptions) -> Result<Flops, Unavailable> {
        let mut sum = Flops::default();
        for (id, fed) in calls {
            let undescribed = || Reason::NoModel.because("a model was called that the client never described");
            sum.add(&self.kinds.get(id).ok_or_else(undescribed)?.flops(fed, self.share, assumed)?, 1.0);
        }
        Ok(sum)
    }
}

impl Kind {
    fn new(described: &CallKind, hello: &Hello, pricer: &Pricer) -> Kind {
        let workload = described.workload();
        let recompute = if described.main { hello.recompute } else { Recompute::None };
        let has_config = described.model.is_some() || described.main;
        let count = has_config.then(|| pricer.count(&workload, recompute)).flatten();
        let mut kind = Kind {
            described: CallKind { model: None, lora: None, ..described.clone() },
            count,
            check: None,
            doubt: None,
        };
        let slack = if described.lora.is_some() && recompute == Recompute::Full { IDLE_GRADIENT } else { 0.0 };
        kind.doubt = kind.counted().and_then(|counted| doubt(counted, described, hello.share()));
        kind.check = kind.counted().map(|counted| match described.recorded.first() {
            Some(_) if kind.doubt.is_some() => FlopsCheck::Unchecked,
            Some(recorded) if agree(&counted.cost, hello.share(), recorded, slack) => FlopsCheck::Agrees,
            Some(_) => FlopsCheck::Differs,
            None => FlopsCheck::Unchecked,
        });
        kind
    }

    fn counted(&self) -> Option<&Counted> {
        self.count.as_deref()?.as_ref().ok()
    }

    fn is_settled(&self) -> bool {
        !self.described.recorded.is_empty() || self.described.unrecorded.is_some()
    }

    fn uses_recording(&self) -> bool {
        !self.described.recorded.is_empty() && matches!(self.check, None | Some(FlopsCheck::Differs))
    }

    fn caveats(&self) -> Caveats {
        let mut caveats = Caveats::default();
        let recorded = self.described.recorded.first();
        if let Some(recorded) = recorded.filter(|_| self.uses_recording()) {
            let config = self.counted().filter(|_| recorded.fed.tokens > 0.0 && misses_attention(recorded));
            // A config makes up for unseen attention, but not for that of a tower which it leaves out.
            if config.is_none_or(|it| recorded.fed.elements > 0.0 && !it.caveats.uncounted.is_empty()) {
                caveats.uncounted.clone_from(&recorded.unknown);
                if self.described.may_attend && !recorded.has_attention && recorded.unknown.is_empty() {
                    caveats.uncounted.push(UNSEEN_ATTENTION.into());
                }
            }
        } else if let Some(counted) = self.counted() {
            caveats.add(&counted.caveats);
            // What the config leaves out has then not run. A tower that was fed has, however little it did that time.
            if self.check == Some(FlopsCheck::Agrees) && recorded.is_some_and(|it| it.fed.elements == 0.0) {
                caveats.uncounted.clear();
            }
        }
        caveats
    }

    fn flops(&self, fed: &CallCounts, share: f64, assumed: &mut Assumptions) -> Result<Flops, Unavailable> {
        let recordings = if self.doubt.is_some() { &[] } else { self.described.recorded.as_slice() };
        let by_config = self.counted().filter(|_| fed.tokens > 0.0).map(|counted| (&counted.cost, load(fed)));
        let mut by_recording = Flops::default();
        recordings
            .iter()
            .for_each(|it| by_recording.add(&self.recorded_flops(it, fed, share), 1.0 / recordings.len() as f64));
        if let [first, second] = recordings
            && !is_near(
                self.recorded_flops(first, fed, share).model,
                self.recorded_flops(second, fed, share).model,
                NOTABLE,
            )
        {
            assumed.insert(Assumption::TypicalRecording);
        }
        if self.uses_recording() {
            // Nothing tells how large an input was that holds no tensor in sight.
            if fed.calls > 0.0 && fed.samples == 0.0 {
                assumed.insert(Assumption::TypicalRecording);
            }
            if recordings.iter().any(|recorded| recorded.guessed > NOTABLE && !is_like(&recorded.fed, fed)) {
                assumed.insert(Assumption::ScaledRecording);
            }
            return Ok(by_recording);
        }
        let Some((cost, load)) = by_config else {
            return if fed.slots > 0.0 && self.counted().is_some() {
                Ok(Flops::default())
            } else {
                Err(self.unpriced())
            };
        };
        assumed.extend(self.counted().and_then(|counted| counted.assumed));
        if cost.has_decoder() {
            assumed.insert(Assumption::FixedLength);
        }
        let counted = cost.flops(&load);
        let model = share * if self.described.cached { counted.full_attention } else { counted.model };
        let slots_per_token = (fed.slots / fed.tokens).max(1.0);
        Ok(Flops {
            model,
            full_attention: Some(share * counted.full_attention),
            padding: model * (slots_per_token - 1.0),
            // A recording also shows the recomputation that no setting of the model tells of.
            recomputed: if recordings.is_empty() {
                Some(share * counted.recomputed * slots_per_token)
            } else {
                by_recording.recomputed
            },
        })
    }

    fn recorded_flops(&self, recorded: &Recorded, fed: &CallCounts, share: f64) -> Flops {
        // A config knows the model's masks, which most calls do not show, and attention in kernels that nobody sees.
        let config = self.counted().filter(|_| fed.tokens > 0.0).map(|counted| counted.cost.by_category(&load(fed)));
        let masked = config.filter(|_| !self.described.cached).and_then(|it| ratio(it.attention_masked, it.attention));
        let mut sum = Flops::default();
        if let Some(config) = config.filter(|_| misses_attention(recorded)) {
            sum.model = share * config.attention * masked.unwrap_or(1.0);
            sum.full_attention = Some(share * config.attention);
        }
        for (&unit, cost) in &recorded.rates {
            let visible = masked.filter(|_| is_pair(&unit)).map_or(cost.visible, |masked| cost.flops * masked);
            let slots_per_token = match unit {
                Unit::Slot | Unit::Pair => ratio(fed.slots, fed.tokens),
                Unit::DecoderSlot | Unit::DecoderPair | Unit::CrossPair => ratio(fed.decoder_slots, fed.decoder_tokens),
                _ => None,
            };
            let slots_per_token = slots_per_token.unwrap_or(1.0).max(1.0);
            let (padding, recomputed) = (visible * (slots_per_token - 1.0), Some(cost.recomputed * slots_per_token));
            sum.add(
                &Flops { model: visible, full_attention: Some(cost.flops), padding, recomputed },
                amount(unit, fed),
            );
        }
        sum
    }

    fn unpriced(&self) -> Unavailable {
        let CallKind { name, unrecorded, .. } = &self.described;
        let why = unrecorded.as_deref().unwrap_or("its recording never arrived");
        let (reason, config) = match self.count.as_deref() {
            Some(Err(unknown)) => (unknown.reason, unknown.detail.as_str()),
            Some(Ok(_)) => (Reason::NoTokens, "its config counts tokens, and its input holds none"),
            None => (Reason::NoModel, "it has no config"),
        };
        reason.because(format!(
            "`{name}` cannot be counted: {why}, and {config}. Declare what a rank does in a step, as in \
             MFUD_DECLARE='{{\"tokens_per_step\": 32768, \"flops_per_token\": 4.8e10}}'"
        ))
    }
}

/// Whether a recording shows none of the attention between tokens that a config counts.
fn misses_attention(recorded: &Recorded) -> bool {
    // Beside pixels or sound, attention of another shape is their tower's. Without them it is the same, over a prefix.
    !recorded.rates.keys().any(is_pair) && (!recorded.has_attention || recorded.fed.elements > 0.0)
}

/// Why a recording can neither confirm a config nor replace it, if that is so.
fn doubt(counted: &Counted, described: &CallKind, share: f64) -> Option<&'static str> {
    let recorded = described.recorded.first()?;
    let products = recorded.rates.iter().filter(|(unit, _)| !is_pair(unit));
    let seen: f64 = products.map(|(&unit, cost)| cost.flops * amount(unit, &recorded.fed)).sum();
    let expected = || share * counted.cost.by_category(&load(&recorded.fed)).linear;
    if counted.model_type.starts_with("llama4") {
        Some("transformers runs every expert on every token, and only the chosen ones are model FLOPs")
    } else if described.lora.is_some() && recorded.fed.tokens > 0.0 && seen < LEAST_SEEN * expected() {
        // Frozen weights get no gradient by which their products would be missed.
        Some("the recording shows few of its products, as when quantized weights have kernels of their own")
    } else {
        None
    }
}

fn load(fed: &CallCounts) -> Load {
    let CallCounts { tokens, length_squares, decoder_tokens, samples, .. } = *fed;
    let decoder_length = ratio(decoder_tokens, samples).unwrap_or(0.0);
    Load { tokens, length_squares, decoder_tokens, decoder_length }
}

/// Whether a config's count and a recording say the same of a batch like the recorded one, without padding.
fn agree(cost: &Cost, share: f64, recorded: &Recorded, slack: f64) -> bool {
    let fed = with_padding(&recorded.fed, ratio(recorded.fed.slots, recorded.fed.samples).unwrap_or(0.0));
    let flops = |attention: bool| -> f64 {
        let rates = recorded.rates.iter().filter(|(unit, _)| is_pair(unit) == attention);
        rates.map(|(&unit, cost)| cost.flops * amount(unit, &fed) / share).sum()
    };
    let (config, products, attention) = (cost.by_category(&load(&fed)), flops(false), flops(true));
    let whole = config.linear + config.attention + config.other;
    // Attention may run in a kernel that is not recorded. So may a scan, or it is done as several times as many products.
    let excess = products - config.linear + if attention > 0.0 { attention - config.attention } else { 0.0 };
    let scans = if fed.elements > 0.0 { config.other..=config.other } else { 0.0..=8.0 * config.other };
    fed.tokens > 0.0
        && (scans.start() - AGREEMENT * whole..=scans.end() + (AGREEMENT + slack) * whole).contains(&excess)
}

/// Whether two sets of calls were fed as much for each call.
fn is_like(a: &CallCounts, b: &CallCounts) -> bool {
    a.named().iter().zip(b.named()).all(|((_, one), (_, other))| is_near(one * b.calls, other * a.calls, AGREEMENT))
}

fn is_near(a: f64, b: f64, share: f64) -> bool {
    (a - b).abs() <= share * a.max(b)
}
