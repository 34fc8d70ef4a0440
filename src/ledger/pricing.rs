//! What a rank's tokens cost, in FLOPs.

use std::collections::BTreeMap;

use super::calls::{CallPrices, FlopsCheck};
use super::interval::{Fed, Interval};
use super::pricer::{Count, Counted, Pricer};
use super::unavailable::{Assumption, Assumptions, Reason, Unavailable};
use crate::model::{Cost, Load, Recompute};
use crate::protocol::{FlopsSource, Hello, Workload};

/// Each rank keeps its own copy of LoRA settings that wait for the daemon's model.
const OPEN_LORA_BYTES: usize = 16 << 10;
/// Of all the models of a hello: a few for each, and one for each distinct attention mask. A family's has under ten.
const MAX_TERMS: usize = 256;

const NO_CALLS: &str = "steps are reported, but no call of a model, as when a compiled function or a CUDA graph makes it. \
    Declare what a rank does in a step, as in MFUD_DECLARE='{\"tokens_per_step\": 32768, \"flops_per_token\": 4.8e10}'";

/// The costs of all the models on a rank's devices.
#[derive(Clone, Debug)]
pub struct Pricing {
    main: Price,
    parts: BTreeMap<String, Price>,
    /// For a rank that counts its calls. `main` then prices only the steps in which it saw none.
    pub calls: Option<CallPrices>,
    /// Kept where the hello names no model, since the daemon's may come or change later.
    open_workload: Option<Workload>,
    pub share: f64,
    recompute: Recompute,
}

#[derive(Clone, Debug)]
struct Price {
    rate: Rate,
    source: &'static str,
    seq_len: Option<f64>,
    decoder_seq_len: Option<f64>,
}

#[derive(Clone, Debug)]
enum Rate {
    PerToken(f64),
    Counted(Count),
}

/// What a model's count leaves out, and what it takes for granted.
#[derive(Clone, Debug, Default)]
pub struct Caveats {
    /// What the model has that is not counted, such as a vision tower.
    pub uncounted: Vec<String>,
    /// What the config left open, and its family's defaults settled.
    pub config_defaults: Vec<String>,
}

impl Caveats {
    pub fn add(&mut self, other: &Caveats) {
        for (all, more) in
            [(&mut self.uncounted, &other.uncounted), (&mut self.config_defaults, &other.config_defaults)]
        {
            let new: Vec<_> = more.iter().filter(|text| !all.contains(text)).cloned().collect();
            all.extend(new);
        }
    }
}

/// The FLOPs of an interval. What a declared cost does not tell is `None`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Flops {
    pub model: f64,
    pub full_attention: Option<f64>,
    /// Spent on slots that hold no token.
    pub padding: f64,
    /// Done a second time for the backward pass, padding included.
    pub recomputed: Option<f64>,
}

impl Default for Flops {
    fn default() -> Self {
        Flops { model: 0.0, full_attention: Some(0.0), padding: 0.0, recomputed: Some(0.0) }
    }
}

impl Flops {
    pub fn add(&mut self, other: &Flops, weight: f64) {
        let sum = |a: Option<f64>, b: Option<f64>| Some(a? + b? * weight);
        self.model += other.model * weight;
        self.full_attention = sum(self.full_attention, other.full_attention);
        self.padding += other.padding * weight;
        self.recomputed = sum(self.recomputed, other.recomputed);
    }

    fn declared(model: f64, batch: &Fed, recompute: Recompute) -> Flops {
        let recomputed = (recompute == Recompute::None).then_some(0.0);
        Flops { model, full_attention: None, padding: model * (slots_per_token(batch) - 1.0), recomputed }
    }
}

impl Pricing {
    pub(super) fn new(hello: &Hello, pricer: &Pricer) -> Pricing {
        let workload = hello.workload();
        let mut main = Price::new(&workload, hello.recompute, pricer);
        if hello.flops_per_token.is_some() && hello.flops_source == FlopsSource::Measured {
            main.source = "measured";
        }
        let parts = hello.parts.iter().map(|(name, part)| {
            let mut price = Price::new(part, hello.recompute, pricer);
            if part.model.is_none() && part.flops_per_token.is_none() {
                price.rate = Rate::unknown(Reason::NoModel, "it needs `model` or `flops_per_token`");
            }
            if let Some(why) = price.failure() {
                price.rate = Rate::unknown(why.reason, format!("part `{name}`: {}", why.detail));
            }
            price.seq_len = price.seq_len.or(hello.seq_len);
            (name.clone(), price)
        });
        let is_open = hello.model.is_none() && hello.flops_per_token.is_none();
        let mut open_workload = is_open.then_some(workload);
        let is_large = |open: &mut Workload| open.lora.as_ref().is_some_and(|it| it.as_str().len() > OPEN_LORA_BYTES);
        if open_workload.take_if(is_large).is_some() {
            main.rate = Rate::unknown(Reason::NoModel, "a `lora` of more than 16 KiB needs `model` in the same hello");
        }
        let (parts, share, recompute) = (parts.collect(), hello.share(), hello.recompute);
        let mut pricing =
            Pricing { main, parts, calls: CallPrices::new(hello, pricer), open_workload, share, recompute };
        let terms: usize = pricing.counts().map(|counted| counted.cost.terms()).sum();
        if terms.max(pricing.calls.as_ref().map_or(0, CallPrices::terms)) > MAX_TERMS {
            pricing.calls = None;
            let detail = "the models have too many distinct attention masks; declare `flops_per_token`";
            let all = pricing.parts.values_mut().chain([&mut pricing.main]);
            all.for_each(|price| price.rate = Rate::unknown(Reason::UnknownModel, detail));
        }
        pricing
    }

    pub fn use_daemon_model(&mut self, pricer: &Pricer) {
        if let Some(workload) = &self.open_workload {
            self.main = Price::new(workload, self.recompute, pricer);
        }
    }

    pub fn has_part(&self, name: &str) -> bool {
        self.parts.contains_key(name)
    }

    /// `config`, `preset`, `daemon`, `recorded`, `declared` or `measured`; empty where there is no cost.
    pub fn source(&self) -> &'static str {
        match &self.calls {
            Some(calls) if calls.uses_a_recording() => "recorded",
            Some(calls) if self.main.failure().is_some() && calls.check().is_some() => "config",
            _ if self.main.failure().is_some() => "",
            _ => self.main.source,
        }
    }

    /// `None` where no config is counted.
    pub fn check(&self) -> Option<FlopsCheck> {
        match &self.calls {
            Some(calls) if calls.uses_a_recording() || calls.check().is_some() => calls.check(),
            _ => self.main.counted().map(|_| FlopsCheck::Unchecked),
        }
    }

    /// Why steps without tokens or calls have no MFU.
    pub fn without_work(&self) -> Unavailable {
        Reason::NoTokens.because(if self.calls.is_some() { NO_CALLS } else { "steps are reported, but no tokens" })
    }

    /// Whether the interval can be priced now as well as later.
    pub fn knows(&self, interval: &Interval) -> bool {
        self.calls.as_ref().is_none_or(|prices| prices.knows(&interval.calls))
    }

    pub fn model_type(&self) -> &str {
        self.main.counted().map_or("", |counted| &counted.model_type)
    }

    pub fn caveats(&self) -> Caveats {
        self.calls.as_ref().and_then(CallPrices::caveats).unwrap_or_else(|| {
            let mut all = Caveats::default();
            self.counts().for_each(|counted| all.add(&counted.caveats));
            all
        })
    }

    /// Why no interval can be priced from its tokens, if that is so.
    pub fn failure(&self) -> Option<&Unavailable> {
        self.prices().find_map(Price::failure).filter(|_| self.calls.is_none())
    }

    /// The interval's sum of squared document lengths, measured or by default.
    pub fn length_squares(&self, batch: &Fed) -> Option<f64> {
        batch.length_squares.or(self.main.seq_len.map(|length| batch.tokens * length))
    }

    /// This rank's own FLOPs in `interval`. Notes in `assumed` the defaults that it had to use.
    pub fn flops(&self, interval: &Interval, assumed: &mut Assumptions) -> Result<Flops, Unavailable> {
        if interval.batch.tokens > 0.0 && interval.batch.slots.is_none() {
            assumed.insert(Assumption::NoPadding);
        }
        if let Some(flops) = interval.flops {
            return Ok(Flops::declared(flops, &interval.batch, self.recompute));
        }
        if let Some(prices) = self.calls.as_ref().filter(|_| !interval.calls.is_empty()) {
            return prices.flops(&interval.calls, assumed);
        }
        if self.calls.is_some() && interval.batch.tokens == 0.0 {
            return Err(self.without_work());
        }
        let parts = self.parts.iter().map(|(name, price)| (price, interval.parts.get(name).unwrap_or(&interval.batch)));
        let mut sum = Flops::default();
        for (price, batch) in [(&self.main, &interval.batch)].into_iter().chain(parts) {
            sum.add(&price.flops(batch, self.recompute, assumed)?, self.share);
        }
        Ok(sum)
    }

    fn prices(&self) -> impl Iterator<Item = &Price> {
        [&self.main].into_iter().chain(self.parts.values())
    }

    fn counts(&self) -> impl Iterator<Item = &Counted> {
        self.prices().filter_map(Price::counted)
    }
}

impl Rate {
    fn unknown(reason: Reason, detail: impl AsRef<str>) -> Rate {
        Rate::Counted(Err(reason.because(detail)).into())
    }
}

impl Price {
    fn new(workload: &Workload, recompute: Recompute, pricer: &Pricer) -> Price {
        const NO_MODEL: &str = "no model is known: send `model` or `flops_per_token`, or give the daemon --model";
        let source = match &workload.model {
            _ if workload.flops_per_token.is_some() => "declared",
            Some(model) if model.is_string() => "preset",
            Some(_) => "config",
            None => "daemon",
        };
        let rate = workload.flops_per_token.map(Rate::PerToken);
        let rate = rate.or_else(|| pricer.count(workload, recompute).map(Rate::Counted));
        let rate = rate.unwrap_or_else(|| Rate::unknown(Reason::NoModel, NO_MODEL));
        Price { rate, source, seq_len: workload.seq_len, decoder_seq_len: workload.decoder_seq_len }
    }

    fn counted(&self) -> Option<&Counted> {
        if let Rate::Counted(count) = &self.rate { count.as_ref().as_ref().ok() } else { None }
    }

    fn failure(&self) -> Option<&Unavailable> {
        if let Rate::Counted(count) = &self.rate { count.as_ref().as_ref().err() } else { None }
    }

    fn flops(&self, batch: &Fed, recompute: Recompute, assumed: &mut Assumptions) -> Result<Flops, Unavailable> {
        assumed.extend(self.counted().and_then(|counted| counted.assumed));
        let cost = match &self.rate {
            Rate::PerToken(flops) => return Ok(Flops::declared(flops * batch.tokens, batch, recompute)),
            Rate::Counted(count) => &count.as_ref().as_ref().map_err(Clone::clone)?.cost,
        };
        if batch.tokens == 0.0 {
            return Ok(Flops::default());
        }
        let flops = cost.flops(&self.load(cost, batch, assumed)?);
        let slots_per_token = slots_per_token(batch);
        Ok(Flops {
            model: flops.model,
            full_attention: Some(flops.full_attention),
            padding: flops.model * (slots_per_token - 1.0),
            recomputed: Some(flops.recomputed * slots_per_token),
        })
    }

    fn load(&self, cost: &Cost, batch: &Fed, assumed: &mut Assumptions) -> Result<Load, Unavailable> {
        let tokens = batch.tokens;
        let length_squares = match (batch.length_squares, cost.fixed_length(), self.seq_len) {
            (Some(squares), _, _) => squares,
            (None, Some(length), _) => tokens * length,
            (None, None, Some(length)) => {
                assumed.insert(Assumption::FixedLength);
                tokens * length
            }
            (None, None, None) => {
                return Err(Reason::NoSeqLen.because("attention needs a length: send `seq_len` or `length_squares`"));
            }
        };
        if !cost.has_decoder() {
            return Ok(Load { tokens, length_squares, ..Load::default() });
        }
        // Reports carry no squared lengths for a decoder, so its sequences always count as equally long.
        assumed.insert(Assumption::FixedLength);
        let sequences = tokens * tokens / length_squares;
        let (decoder_tokens, decoder_length) = match (batch.decoder_tokens, self.decoder_seq_len) {
            (Some(count), length) => (count, length.unwrap_or(count / sequences)),
            (None, Some(length)) => (sequences * length, length),
            (None, None) => {
                let detail = "the decoder needs a length: send `decoder_seq_len` or `decoder_tokens`";
                return Err(Reason::NoSeqLen.because(detail));
            }
        };
        Ok(Load { tokens, length_squares, decoder_tokens, decoder_length })
    }
}

fn slots_per_token(batch: &Fed) -> f64 {
    batch.slots.and_then(|slots| super::tally::ratio(slots, batch.tokens)).unwrap_or(1.0)
}
