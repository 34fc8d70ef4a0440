//! Slow spells that come and go by themselves and cost little, such as an asynchronous save.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::Cause;
use super::baseline::SMALLEST_DROP;

const SPELLS_KEPT: usize = 8;
/// In spans. A longer regression is no spell, and an older spell is forgotten.
const LONGEST: usize = 150;
const OLDEST: u64 = 5000;
/// A drop is like a spell if it is at most this many times as deep.
const ALIKE: f64 = 1.5;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Spell {
    pub cause: Cause,
    pub loss: f64,
    pub spans: usize,
    /// How many spans the run had had when it began.
    pub began: u64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Routine(VecDeque<Spell>);

impl Routine {
    /// Takes a regression from which the run has recovered.
    pub fn note(&mut self, spell: Spell) {
        if spell.spans <= LONGEST {
            self.0.push_front(spell);
            self.0.truncate(SPELLS_KEPT);
        }
    }

    /// For how many spans a drop may last untold, if two like it have passed and all of them cost little.
    pub fn grace(&self, cause: Cause, loss: f64, now: u64) -> Option<usize> {
        let age = |spell: &Spell| now.saturating_sub(spell.began);
        // What slows the whole step shows now in one part and now in another.
        let is_same = |other: Cause| other == cause || (other.is_only_a_part() && cause.is_only_a_part());
        let is_alike = |spell: &&Spell| is_same(spell.cause) && loss <= ALIKE * spell.loss && age(spell) <= OLDEST;
        let alike: Vec<&Spell> = self.0.iter().filter(is_alike).collect();
        let spans_lost: f64 = alike.iter().map(|spell| spell.loss * spell.spans as f64).sum();
        let is_routine = alike.len() >= 2 && spans_lost < SMALLEST_DROP * age(alike.last()?) as f64;
        alike.iter().map(|spell| 2 * spell.spans).max().filter(|_| is_routine)
    }
}
