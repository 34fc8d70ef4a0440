//! The time that data-parallel ranks lose because their batches of the same steps are not the same amount of work.
//!
//! Over many steps each rank has its share of long batches, so they are compared at every step that all have reported.

use std::collections::BTreeMap;

use super::statistics::mean;
use super::tally::Tally;
use crate::protocol::Measure;

/// Reports of one run that may wait for those of other ranks. Beyond it the oldest are compared together with later ones.
const MAX_WAITING: usize = 2048;
/// The backward pass takes twice as long as the forward pass.
const PASSES_PER_FORWARD: f64 = 3.0;
/// Work that differs by less is equal.
const TOLERANCE: f64 = 0.01;

/// A rank's running totals, or their growth.
#[derive(Clone, Copy, Debug)]
pub struct Load {
    /// FLOPs with those of padding, or slots where they have no price.
    work: f64,
    length_squares: f64,
    forward: f64,
    /// Of the forward and backward passes, as far as they are known.
    seconds: f64,
}

impl Load {
    pub fn of(tally: &Tally) -> Load {
        let amount = |measure| tally.measured[measure].unwrap_or(0.0);
        let flops = tally.flop_rate.top + tally.padding_flops;
        let others = [Measure::DataWait, Measure::Optimizer, Measure::Generation, Measure::BetweenSteps];
        Load {
            work: if flops > 0.0 { flops } else { tally.fill.bottom },
            length_squares: tally.length.top,
            forward: amount(Measure::Forward),
            seconds: tally.seconds.train - others.map(amount).iter().sum::<f64>(),
        }
    }

    fn since(self, earlier: Load) -> Load {
        Load {
            work: self.work - earlier.work,
            length_squares: self.length_squares - earlier.length_squares,
            forward: self.forward - earlier.forward,
            seconds: (self.seconds - earlier.seconds).max(0.0),
        }
    }
}

#[derive(Debug, Default)]
pub struct Balance {
    /// By step, each with its rank.
    reported: BTreeMap<u64, Vec<(u32, Load)>>,
    waiting: usize,
    compared: BTreeMap<u32, Load>,
}

impl Balance {
    /// Takes the totals of one of `ranks` ranks. Returns the seconds that each has lost, once all have reached `step`.
    pub fn note(&mut self, rank: u32, step: u64, load: Load, ranks: usize) -> Vec<(u32, f64)> {
        let loads = self.reported.entry(step).or_default();
        loads.push((rank, load));
        self.waiting += 1;
        if loads.len() < ranks {
            if self.waiting > MAX_WAITING {
                self.waiting -= self.reported.pop_first().map_or(0, |(_, oldest)| oldest.len());
            }
            return Vec::new();
        }
        let now = std::mem::take(loads);
        let later = self.reported.split_off(&(step + 1));
        self.waiting -= now.len() + std::mem::replace(&mut self.reported, later).values().map(Vec::len).sum::<usize>();
        let grown = now.iter().map(|(rank, load)| Some((*rank, load.since(*self.compared.get(rank)?))));
        let lost = grown.collect::<Option<Vec<_>>>().and_then(|grown| losses(&grown));
        self.compared = now.into_iter().collect();
        lost.unwrap_or_default()
    }
}

fn losses(loads: &[(u32, Load)]) -> Option<Vec<(u32, f64)>> {
    // A rank without work is a part of a model, not a replica.
    loads.iter().all(|(_, load)| load.work > 0.0).then_some(())?;
    let heaviest = |by: fn(&Load) -> f64| {
        let most = loads.iter().map(|(_, load)| *load).max_by(|a, b| by(a).total_cmp(&by(b)))?;
        (mean(loads.iter().map(|(_, load)| by(load)))? < by(&most) * (1.0 - TOLERANCE)).then_some(most)
    };
    let each = |lost: &dyn Fn(&Load) -> f64| loads.iter().map(|(rank, load)| (*rank, lost(load))).collect();
    if let Some(most) = heaviest(|load| load.work) {
        return Some(each(&|load| most.seconds * (1.0 - load.work / most.work)));
    }
    // A cost per token does not tell what longer documents cost, but the clock does. Its noise cancels over the steps.
    let longest = heaviest(|load| load.length_squares)?;
    Some(each(&|load| PASSES_PER_FORWARD * (longest.forward - load.forward)))
}
