//! The figures that a tally gives: MFU, the figures related to it, and where the rest of the peak went.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use strum::IntoStaticStr;

use super::parts::StepParts;
use super::tally::{Tally, WithPeak, ratio};
use super::unavailable::NoGoodput;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Figures {
    pub mfu: Option<f64>,
    pub mfu_full_attention: Option<f64>,
    pub mfu_bf16: Option<f64>,
    pub hfu: Option<f64>,
    pub flops_per_second_per_device: Option<f64>,
    pub tokens_per_second_per_device: Option<f64>,
    pub samples_per_second_per_device: Option<f64>,
    /// Training seconds per step.
    pub step_seconds: Option<f64>,
    pub goodput: Option<f64>,
    /// Holds for the breakdown too, which is over the same time.
    pub goodput_unavailable: Option<NoGoodput>,
    pub breakdown: Option<Breakdown>,
    pub step_parts: Option<StepParts>,
    /// The share of training time that the client itself took.
    pub client_overhead: Option<f64>,
}

/// Shares of the devices' peak over wall-clock time. They add up to 1.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Breakdown {
    pub model: f64,
    pub padding: f64,
    pub recomputation: f64,
    pub data_wait: f64,
    pub throttling: f64,
    pub warmup: f64,
    pub restart: f64,
    pub pauses: BTreeMap<Arc<str>, f64>,
    /// Not measured, but what is left of training time. Negative only where MFU is above 100%.
    pub remainder: f64,
}

/// What a share of a [`Breakdown`] went into. In snake case it is the label of the share in metrics.
#[derive(Clone, Copy, Debug, PartialEq, IntoStaticStr)]
#[strum(serialize_all = "snake_case")]
pub enum ShareKind {
    Model,
    Padding,
    Recomputation,
    DataWait,
    Throttling,
    Warmup,
    Restart,
    Pause,
    Remainder,
}

impl ShareKind {
    /// For people. `pause` is the name of the pause, where the share is one.
    pub fn name(self, pause: &str) -> String {
        match self {
            Self::Model => "model FLOPs".into(),
            Self::Padding => "padding".into(),
            Self::Recomputation => "recomputation".into(),
            Self::DataWait => "data wait".into(),
            Self::Throttling => "throttling".into(),
            Self::Warmup => "warm-up".into(),
            Self::Restart => "restarts".into(),
            Self::Pause => format!("pause: {pause}"),
            Self::Remainder => "remainder".into(),
        }
    }
}

impl Figures {
    pub fn of(tally: &Tally) -> Figures {
        let WithPeak { flops, capacity, bf16_capacity, .. } = &tally.with_peak;
        let shows_pauses = tally.hidden_pauses.is_none();
        Figures {
            mfu: tally.mfu(),
            mfu_full_attention: flops.full_attention.and_then(|full| ratio(full, capacity.train)),
            mfu_bf16: bf16_capacity.and_then(|capacity| ratio(flops.model, capacity)),
            hfu: flops.recomputed.and_then(|again| ratio(flops.model + flops.padding + again, capacity.train)),
            flops_per_second_per_device: tally.flop_rate.value(),
            tokens_per_second_per_device: tally.throughput.value(),
            samples_per_second_per_device: tally.sample_rate.value(),
            step_seconds: tally.step_seconds.value(),
            goodput: if shows_pauses { ratio(tally.seconds.train, tally.seconds.sum()) } else { None },
            goodput_unavailable: tally.hidden_pauses.map(NoGoodput),
            breakdown: if shows_pauses { Breakdown::of(&tally.with_peak) } else { None },
            step_parts: StepParts::of(tally),
            client_overhead: tally.client_overhead(),
        }
    }

    /// Above the peak: the FLOP count, the token count or the peak is wrong.
    pub fn is_implausible(&self) -> bool {
        self.mfu.is_some_and(|mfu| mfu > 1.0)
    }
}

impl Breakdown {
    fn of(with_peak: &WithPeak) -> Option<Breakdown> {
        let WithPeak { flops, capacity, .. } = with_peak;
        ratio(flops.model, capacity.train)?;
        let whole = capacity.sum();
        // Each loss is an upper bound (a device may work while its host waits), so it gets only what is still unexplained.
        let mut left = capacity.train - flops.model;
        let mut take = |loss: f64| {
            let taken = loss.min(left).max(0.0);
            left -= taken;
            taken / whole
        };
        Some(Breakdown {
            model: flops.model / whole,
            padding: take(flops.padding),
            recomputation: take(flops.recomputed.unwrap_or(0.0)),
            data_wait: take(with_peak.data_wait),
            throttling: take(with_peak.throttling),
            warmup: capacity.warmup / whole,
            restart: capacity.restart / whole,
            pauses: capacity.pauses.iter().map(|(name, amount)| (name.clone(), amount / whole)).collect(),
            remainder: left / whole,
        })
    }

    /// Each share with its kind, and with its name where it is a pause.
    pub fn shares(&self) -> impl Iterator<Item = (ShareKind, &str, f64)> {
        let fixed = [
            (ShareKind::Model, "", self.model),
            (ShareKind::Padding, "", self.padding),
            (ShareKind::Recomputation, "", self.recomputation),
            (ShareKind::DataWait, "", self.data_wait),
            (ShareKind::Throttling, "", self.throttling),
            (ShareKind::Warmup, "", self.warmup),
            (ShareKind::Restart, "", self.restart),
        ];
        let pauses = self.pauses.iter().map(|(name, share)| (ShareKind::Pause, &**name, *share));
        fixed.into_iter().chain(pauses).chain([(ShareKind::Remainder, "", self.remainder)])
    }
}
