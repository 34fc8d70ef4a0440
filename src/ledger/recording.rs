//! From a recording's operators to costs that hold for other batches too.
//!
//! An operator's shape is matched against what its call was fed. A product with as many rows as the batch has slots
//! costs so much a slot, attention over the batch's length so much a pair, and so on.

use std::collections::BTreeMap;
use std::io::Read;

use base64::engine::general_purpose::STANDARD;
use base64::read::DecoderReader;
use flate2::read::GzDecoder;

use super::tally::ratio;
use crate::protocol::{CallCounts, Counted, Recorded, RecordedCall, Recording, Unit, limits};
use crate::text::{percent, shortened};
use crate::trace::{self, Operators, Shape, Term};

/// The share of a model's trained weights that may be missing from the products, as small tables of positions are.
const UNSEEN_TOLERANCE: f64 = 0.02;

/// The error names what is wrong with the recording.
pub fn count(recording: &Recording) -> Result<Counted, String> {
    let operators =
        unpack(&recording.operators).and_then(|json| trace::count_operators(json).map_err(|e| e.to_string()));
    let operators = operators.map_err(|problem| format!("`operators` is damaged: {problem}"))?;
    let mut by_kind = BTreeMap::<&str, Vec<(&RecordedCall, &[Term])>>::new();
    for (number, call) in (0..).zip(&recording.calls) {
        let terms = operators.calls.get(&number).map_or(&[][..], Vec::as_slice);
        by_kind.entry(&call.kind).or_default().push((call, terms));
    }
    let mut counted = Counted { id: recording.id, precision: precision(&operators), ..Counted::default() };
    for (kind, calls) in by_kind.into_iter().take(limits::KINDS_OF_CALL) {
        let matrices = recording.matrices.get(kind).map_or(&[][..], Vec::as_slice);
        match blindness(&operators, matrices, calls.iter().any(|(_, terms)| !terms.is_empty())) {
            Some(why) => _ = counted.unrecorded.insert(kind.into(), shortened(&why, limits::LABEL_BYTES)),
            None => _ = counted.recorded.insert(kind.into(), rates(&calls, &operators)),
        }
    }
    Ok(counted)
}

fn unpack(text: &str) -> Result<impl Read, String> {
    let json = GzDecoder::new(DecoderReader::new(text.as_bytes(), &STANDARD));
    json.header().ok_or("it is not gzip in base64")?;
    Ok(json)
}

/// Why the recording cannot have seen all the work of a model with these `matrices`, if that is so.
fn blindness(operators: &Operators, matrices: &[Vec<u64>], has_products: bool) -> Option<String> {
    let unseen = operators.unseen_share(matrices);
    if !has_products && !matrices.is_empty() {
        Some("the recording shows no product, as when a CUDA graph is replayed".into())
    } else if unseen > UNSEEN_TOLERANCE {
        Some(format!(
            "{} of its trained weights enter no recorded product, so a library's own kernels use them",
            percent(unseen)
        ))
    } else {
        let unknown = operators.unknown.iter().find(|name| !is_attention(name));
        unknown.map(|name| format!("there is no formula for the operator `{name}`"))
    }
}

fn is_attention(operator: &str) -> bool {
    ["attn", "attention"].iter().any(|word| operator.to_lowercase().contains(word))
}

fn precision(operators: &Operators) -> Option<&'static str> {
    let mut flops = BTreeMap::new();
    for term in operators.calls.values().flatten() {
        *flops.entry(term.precision).or_insert(0.0) += term.flops;
    }
    flops.into_iter().max_by(|a, b| a.1.total_cmp(&b.1))?.0
}

fn rates(calls: &[(&RecordedCall, &[Term])], operators: &Operators) -> Recorded {
    let unknown = operators.unknown.iter().take(limits::UNKNOWN_OPERATORS);
    let mut recorded = Recorded { unknown: unknown.map(|name| shortened(name, 80)).collect(), ..Recorded::default() };
    let shards = operators.calls.values().flatten().filter_map(|term| term.shards).fold(1.0, f64::max);
    let (mut all, mut guessed) = (0.0, 0.0);
    for (call, terms) in calls {
        recorded.fed = recorded.fed.plus(&call.fed, 1.0);
        let batch = Batch::of(call, terms);
        for term in *terms {
            let matched = batch.unit_of(term);
            let unit = matched.unwrap_or_else(|| batch.likely_unit(term));
            let weight = batch.widening(term, unit) * own_share(term, shards);
            let cost = recorded.rates.entry(unit).or_default();
            cost.flops += term.flops * weight;
            cost.visible += term.visible * weight;
            cost.recomputed += term.recomputed * weight;
            recorded.has_attention |= match term.shape {
                Shape::Attention { .. } | Shape::PackedAttention { .. } => true,
                Shape::Product { batch, .. } => batch > 1 && matched.is_none_or(|unit| is_pair(&unit)),
                _ => false,
            };
            all += term.flops;
            guessed += if matched.is_none() { term.flops } else { 0.0 };
        }
    }
    for (&unit, cost) in &mut recorded.rates {
        let amount: f64 = calls.iter().map(|(call, _)| amount(unit, &with_padding(&call.fed, call.keys))).sum();
        let amount = if unit == Unit::Token { recorded.fed.tokens } else { amount };
        for flops in [&mut cost.flops, &mut cost.visible, &mut cost.recomputed] {
            *flops = ratio(*flops, amount).unwrap_or(0.0).clamp(0.0, limits::TOTAL);
        }
    }
    recorded.guessed = ratio(guessed, all).unwrap_or(0.0);
    recorded
}

/// Under tensor parallelism, every rank repeats the layers that are not split. The job needs them once.
fn own_share(term: &Term, shards: f64) -> f64 {
    match (term.shards, &term.shape) {
        (Some(split), _) => split / shards,
        (None, Shape::Product { batch: 1, .. } | Shape::Convolution { .. } | Shape::Recurrent { .. }) => 1.0 / shards,
        // Attention works on plain tensors that hold only the rank's own heads.
        (None, _) => 1.0,
    }
}

/// Whether the unit is that of attention between tokens.
pub fn is_pair(unit: &Unit) -> bool {
    matches!(unit, Unit::Pair | Unit::DecoderPair | Unit::CrossPair)
}

/// How many of a unit there are in what calls were fed. Padding is not counted.
pub fn amount(unit: Unit, fed: &CallCounts) -> f64 {
    let per_sample = |count: f64| ratio(count, fed.samples).unwrap_or(0.0);
    match unit {
        Unit::Call => fed.calls,
        Unit::Sample => fed.samples,
        Unit::Slot | Unit::Token => fed.tokens,
        Unit::DecoderSlot => fed.decoder_tokens,
        Unit::Element => fed.elements,
        Unit::Pair => fed.length_squares,
        Unit::DecoderPair => fed.decoder_tokens * per_sample(fed.decoder_tokens),
        Unit::CrossPair => fed.decoder_tokens * per_sample(fed.tokens),
        Unit::ElementPair => fed.elements * per_sample(fed.elements),
    }
}

/// The same calls, had every slot held a token that attends to so many `keys`. That is what operators work on.
pub fn with_padding(fed: &CallCounts, keys: f64) -> CallCounts {
    CallCounts { tokens: fed.slots, length_squares: fed.slots * keys, decoder_tokens: fed.decoder_slots, ..*fed }
}

/// The sizes of one recorded call. One that the call does not have is 0, and matches nothing.
struct Batch {
    samples: u64,
    slots: u64,
    tokens: u64,
    length: u64,
    keys: u64,
    decoder_length: u64,
    has_elements: bool,
    /// The rows of all forward products with one shape of matrix, since experts and chunks each take some of the batch.
    rows_by_matrix: BTreeMap<(u64, u64), u64>,
}

impl Batch {
    fn of(call: &RecordedCall, terms: &[Term]) -> Batch {
        let CallCounts { samples, slots, tokens, decoder_slots, elements, .. } = call.fed;
        let mut rows_by_matrix = BTreeMap::<_, u64>::new();
        for term in terms.iter().filter(|term| term.backward < term.flops) {
            if let Shape::Product { batch, rows, inner, columns } = term.shape {
                let sum = rows_by_matrix.entry((inner, columns)).or_default();
                *sum = sum.saturating_add(batch.saturating_mul(rows));
            }
        }
        Batch {
            samples: samples as u64,
            slots: slots as u64,
            tokens: tokens as u64,
            length: (slots / samples.max(1.0)) as u64,
            keys: call.keys as u64,
            decoder_length: (decoder_slots / samples.max(1.0)) as u64,
            has_elements: elements > 0.0,
            rows_by_matrix,
        }
    }

    /// The unit that the operator's shape shows, if it shows one.
    fn unit_of(&self, term: &Term) -> Option<Unit> {
        match term.shape {
            Shape::Attention { queries, keys, .. } => self.pairs(queries, keys),
            Shape::PackedAttention { tokens, .. } => [self.slots, self.tokens].contains(&tokens).then_some(Unit::Pair),
            Shape::Convolution { .. } if self.has_elements => Some(Unit::Element),
            Shape::Convolution { batch } => (batch == self.samples && self.slots > 0).then_some(Unit::Slot),
            Shape::Recurrent { rows } => self.rows(rows),
            Shape::Product { batch, rows, inner, columns } => {
                // Attention that is written out has a product for each sample and head.
                let has_heads = batch > 1 && batch.is_multiple_of(self.samples);
                let pairs = [(rows, columns), (rows, inner), (inner, columns)].map(|(q, k)| self.pairs(q, k));
                let is_backward = term.backward >= term.flops;
                let attention = pairs[..2 + usize::from(is_backward)].iter().flatten().next().filter(|_| has_heads);
                // Without its forward product, a gradient's rows may be any of its three sizes.
                let sizes = &[rows, inner, columns][..if is_backward { 3 } else { 1 }];
                let by_size = || sizes.iter().find_map(|&size| self.rows(batch.saturating_mul(size)));
                attention.copied().or_else(by_size).or_else(|| self.split_rows(term))
            }
        }
    }

    fn pairs(&self, queries: u64, keys: u64) -> Option<Unit> {
        let (length, decoder) = (self.length, self.decoder_length);
        let kinds = [
            (length, self.keys, Unit::Pair),
            (decoder, decoder, Unit::DecoderPair),
            (decoder, length, Unit::CrossPair),
        ];
        kinds.into_iter().find(|&(q, k, _)| q > 0 && k > 0 && (q, k) == (queries, keys)).map(|(.., unit)| unit)
    }

    fn rows(&self, rows: u64) -> Option<Unit> {
        let kinds = [
            (self.slots, Unit::Slot),
            // A head that leaves out each row's last position, which has nothing to predict.
            (self.slots.saturating_sub(self.samples), Unit::Slot),
            (self.tokens, Unit::Token),
            (self.decoder_length.saturating_mul(self.samples), Unit::DecoderSlot),
            (self.samples, Unit::Sample),
        ];
        kinds.into_iter().find(|&(count, _)| count > 0 && count == rows).map(|(_, unit)| unit)
    }

    /// For products that each take some of the rows, and together every slot or token once or several times.
    fn split_rows(&self, term: &Term) -> Option<Unit> {
        let Shape::Product { inner, columns, .. } = term.shape else { return None };
        let rows = *self.rows_by_matrix.get(&(inner, columns)).filter(|_| !self.has_elements)?;
        let kinds = [
            (self.slots, Unit::Slot),
            (self.slots.saturating_sub(self.samples), Unit::Slot),
            (self.tokens, Unit::Token),
        ];
        kinds.into_iter().find(|&(count, _)| rows.is_multiple_of(count)).map(|(_, unit)| unit)
    }

    fn likely_unit(&self, term: &Term) -> Unit {
        let is_attention = matches!(term.shape, Shape::Attention { .. } | Shape::PackedAttention { .. });
        match (self.has_elements, self.slots > 0) {
            (true, false) if is_attention && self.samples > 0 => Unit::ElementPair,
            (true, _) => Unit::Element,
            (false, true) if is_attention => Unit::Pair,
            // Rows that do not divide among the samples were picked from the real tokens, as those with a label are.
            (false, true) => match term.shape {
                Shape::Product { batch: 1, rows, .. }
                    if term.backward < term.flops && self.tokens > 0 && !rows.is_multiple_of(self.samples) =>
                {
                    Unit::Token
                }
                _ => Unit::Slot,
            },
            (false, false) => Unit::Call,
        }
    }

    /// Attention over packed documents is scaled to whole rows, over which the rate of a pair is taken.
    fn widening(&self, term: &Term, unit: Unit) -> f64 {
        let (Shape::PackedAttention { tokens, sequences, .. }, Unit::Pair) = (&term.shape, unit) else { return 1.0 };
        ratio(self.slots as f64 * self.keys as f64 * *sequences as f64, (*tokens as f64).powi(2)).unwrap_or(1.0)
    }
}
