//! What a rank's tokens cost, in FLOPs.

use std::collections::BTreeMap;

use super::Node;
use super::interval::{Batch, Interval};
use super::terms::{Lots, OwnTerms, SpareTerms};
use super::unavailable::{Assumptions, Reason, Unavailable};
use crate::model::{Allowance, Cost, Load, Model, ModelError, Recompute};
use crate::protocol::{FlopsSource, Hello, Workload};

/// Each rank keeps its own copy of LoRA settings that wait for the daemon's model.
const OPEN_LORA_BYTES: usize = 16 << 10;

/// The costs of all the models on a rank's devices.
#[derive(Clone, Debug)]
pub struct Pricing {
    main: Price,
    parts: BTreeMap<String, Price>,
    /// Kept where the hello names no model, since the daemon's may come or change later.
    open_workload: Option<Workload>,
    share: f64,
    recompute: Recompute,
}

#[derive(Clone, Debug)]
struct Price {
    rate: Result<Rate, Unavailable>,
    source: &'static str,
    seq_len: Option<f64>,
    decoder_seq_len: Option<f64>,
}

#[derive(Clone, Debug)]
enum Rate {
    PerToken(f64),
    Counted { cost: Cost, model_type: String, caveats: Caveats, _lots: Lots },
}

/// What the models of one hello may still take together.
struct Room<'a> {
    patterns: Allowance,
    terms: OwnTerms,
    spare_terms: &'a SpareTerms,
}

impl Room<'_> {
    fn on(node: &Node) -> Room<'_> {
        Room { patterns: Allowance::default(), terms: OwnTerms::default(), spare_terms: &node.spare_terms }
    }
}

/// What a model's count leaves out, and what it takes for granted.
#[derive(Clone, Debug, Default)]
pub struct Caveats {
    /// What the model has that is not counted, such as a vision tower.
    pub uncounted: Vec<String>,
    /// What the config left open, and its family's defaults settled.
    pub config_defaults: Vec<String>,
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

    fn declared(model: f64, batch: &Batch, recompute: Recompute) -> Flops {
        let recomputed = (recompute == Recompute::None).then_some(0.0);
        Flops { model, full_attention: None, padding: model * (slots_per_token(batch) - 1.0), recomputed }
    }
}

impl Pricing {
    pub fn new(hello: &Hello, node: &Node) -> Pricing {
        let (workload, mut room) = (hello.workload(), Room::on(node));
        let mut main = Price::new(&workload, hello.recompute, node.model.as_ref(), &mut room);
        if hello.flops_per_token.is_some() && hello.flops_source == FlopsSource::Measured {
            main.source = "measured";
        }
        let parts = hello.parts.iter().map(|(name, part)| {
            let mut price = Price::new(part, hello.recompute, None, &mut room);
            if part.model.is_none() && part.flops_per_token.is_none() {
                price.rate = Err(Reason::NoModel.because("it needs `model` or `flops_per_token`"));
            }
            price.seq_len = price.seq_len.or(hello.seq_len);
            price.rate = price.rate.map_err(|why| why.reason.because(format!("part `{name}`: {}", why.detail)));
            (name.clone(), price)
        });
        let is_open = hello.model.is_none() && hello.flops_per_token.is_none();
        let mut open_workload = is_open.then_some(workload);
        let is_large = |open: &mut Workload| open.lora.as_ref().is_some_and(|it| it.as_str().len() > OPEN_LORA_BYTES);
        if open_workload.take_if(is_large).is_some() {
            main.rate = Err(Reason::NoModel.because("a `lora` of more than 16 KiB needs `model` in the same hello"));
        }
        Pricing { main, parts: parts.collect(), open_workload, share: hello.share(), recompute: hello.recompute }
    }

    pub fn use_daemon_model(&mut self, node: &Node) {
        if let Some(workload) = &self.open_workload {
            self.main = Price::new(workload, self.recompute, node.model.as_ref(), &mut Room::on(node));
        }
    }

    pub fn share(&self) -> f64 {
        self.share
    }

    pub fn has_part(&self, name: &str) -> bool {
        self.parts.contains_key(name)
    }

    /// `config`, `preset`, `daemon`, `declared` or `measured`; empty where there is no cost.
    pub fn source(&self) -> &'static str {
        if self.main.rate.is_ok() { self.main.source } else { "" }
    }

    pub fn model_type(&self) -> &str {
        match &self.main.rate {
            Ok(Rate::Counted { model_type, .. }) => model_type,
            _ => "",
        }
    }

    pub fn caveats(&self) -> Caveats {
        let mut all = Caveats::default();
        for price in self.prices() {
            if let Ok(Rate::Counted { caveats, .. }) = &price.rate {
                all.uncounted.extend_from_slice(&caveats.uncounted);
                all.config_defaults.extend_from_slice(&caveats.config_defaults);
            }
        }
        all
    }

    /// Why no interval can be priced from its tokens, if that is so.
    pub fn failure(&self) -> Option<&Unavailable> {
        self.prices().find_map(|price| price.rate.as_ref().err())
    }

    /// The interval's sum of squared document lengths, measured or by default.
    pub fn length_squares(&self, batch: &Batch) -> Option<f64> {
        batch.length_squares.or(self.main.seq_len.map(|length| batch.tokens * length))
    }

    /// This rank's own FLOPs in `interval`. Notes in `assumed` the defaults that it had to use.
    pub fn flops(&self, interval: &Interval, assumed: &mut Assumptions) -> Result<Flops, Unavailable> {
        assumed.no_padding = interval.batch.tokens > 0.0 && interval.batch.slots.is_none();
        if let Some(flops) = interval.flops {
            return Ok(Flops::declared(flops, &interval.batch, self.recompute));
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
}

impl Price {
    fn new(workload: &Workload, recompute: Recompute, daemon_model: Option<&Model>, room: &mut Room) -> Price {
        let unknown = |error: ModelError| Reason::UnknownModel.because(error.to_string());
        let mut counted = |model: &Model| {
            let lora = model.lora_within(workload.lora.as_ref(), &mut room.patterns).map_err(unknown)?;
            let cost = model.cost(workload.mode, lora.as_ref(), recompute);
            let _lots = room.terms.take(cost.terms(), room.spare_terms).ok_or_else(|| {
                let detail = "this node's models have too many distinct attention masks; declare `flops_per_token`";
                Reason::UnknownModel.because(detail)
            })?;
            let caveats = Caveats { uncounted: model.uncounted().into(), config_defaults: model.assumed().into() };
            Ok(Rate::Counted { cost, model_type: model.model_type().into(), caveats, _lots })
        };
        let (source, rate) = match (workload.flops_per_token, &workload.model, daemon_model) {
            (Some(flops), _, _) => ("declared", Ok(Rate::PerToken(flops))),
            (None, Some(text), _) => (
                if text.is_string() { "preset" } else { "config" },
                Model::from_json(&text.into()).map_err(unknown).and_then(|model| counted(&model)),
            ),
            (None, None, Some(model)) => ("daemon", counted(model)),
            (None, None, None) => {
                let detail = "no model is known: send `model` or `flops_per_token`, or give the daemon --model";
                ("", Err(Reason::NoModel.because(detail)))
            }
        };
        Price { rate, source, seq_len: workload.seq_len, decoder_seq_len: workload.decoder_seq_len }
    }

    fn flops(&self, batch: &Batch, recompute: Recompute, assumed: &mut Assumptions) -> Result<Flops, Unavailable> {
        match self.rate.as_ref().map_err(Clone::clone)? {
            Rate::PerToken(flops) => Ok(Flops::declared(flops * batch.tokens, batch, recompute)),
            Rate::Counted { .. } if batch.tokens == 0.0 => Ok(Flops::default()),
            Rate::Counted { cost, .. } => {
                let flops = cost.flops(&self.load(cost, batch, assumed)?);
                let slots_per_token = slots_per_token(batch);
                Ok(Flops {
                    model: flops.model,
                    full_attention: Some(flops.full_attention),
                    padding: flops.model * (slots_per_token - 1.0),
                    recomputed: Some(flops.recomputed * slots_per_token),
                })
            }
        }
    }

    fn load(&self, cost: &Cost, batch: &Batch, assumed: &mut Assumptions) -> Result<Load, Unavailable> {
        let tokens = batch.tokens;
        let length_squares = match (batch.length_squares, cost.fixed_length(), self.seq_len) {
            (Some(squares), _, _) => squares,
            (None, Some(length), _) => tokens * length,
            (None, None, Some(length)) => {
                assumed.fixed_length = true;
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
        assumed.fixed_length = true;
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

fn slots_per_token(batch: &Batch) -> f64 {
    batch.slots.and_then(|slots| super::tally::ratio(slots, batch.tokens)).unwrap_or(1.0)
}
