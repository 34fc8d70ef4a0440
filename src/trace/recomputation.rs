//! Recognises forward operators that run again.

use std::collections::HashMap;

use super::Shape;
use super::formulas::Work;

/// What an operator and its recomputation have in common.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Signature {
    shape: Shape,
    flops: u64,
    transposed: [bool; 2],
}

impl Signature {
    pub fn of(work: &Work) -> Signature {
        Signature { shape: work.shape, flops: work.flops as u64, transposed: work.transposed }
    }
}

/// The operators of a compiled or custom autograd function, whose backward pass recomputes with gradients off.
#[derive(Default)]
pub struct Region<'a> {
    pub forward: Vec<&'a Work>,
    /// With their places in the recording.
    pub backward: Vec<(usize, &'a Work)>,
}

/// The products of the same three sizes in any order, which a product shares with both of its gradients.
#[derive(Default)]
struct Family {
    /// Backward operators beyond two for each forward one.
    excess: i64,
    layout: Option<[bool; 2]>,
    /// A gradient may have the signature of a forward product. Among linear layers it cannot: it has another layout.
    is_ambiguous: bool,
}

fn sizes(work: &Work) -> Option<(u64, [u64; 3])> {
    let Shape::Product { batch, rows, inner, columns } = work.shape else { return None };
    let mut sizes = [rows, inner, columns];
    sizes.sort_unstable();
    Some((batch, sizes))
}

impl Region<'_> {
    /// The places of the backward pass's operators that repeat a forward one.
    pub fn recomputed(&self) -> Vec<usize> {
        let (mut originals, mut families) = (HashMap::<_, u32>::new(), HashMap::<_, Family>::new());
        for work in &self.forward {
            *originals.entry(Signature::of(work)).or_default() += 1;
            let Some(sizes) = sizes(work) else { continue };
            let family = families.entry(sizes).or_default();
            family.excess -= 2;
            // Kernels for fewer than 16 bits take one layout only, and a size of 1 has no layout.
            family.is_ambiguous |= *family.layout.get_or_insert(work.transposed) != work.transposed
                || !matches!(work.precision, Some("fp32" | "bf16" | "fp16"))
                || sizes.0 > 1
                || sizes.1[0] == 1;
        }
        for sizes in self.backward.iter().filter_map(|(_, work)| sizes(work)) {
            families.entry(sizes).or_default().excess += 1;
        }
        let mut repeats = |work: &Work| {
            let Some(left) = originals.get_mut(&Signature::of(work)).filter(|left| **left > 0) else { return false };
            if let Some(family) = sizes(work).and_then(|sizes| families.get_mut(&sizes)) {
                if family.is_ambiguous && family.excess <= 0 {
                    return false;
                }
                family.excess -= 1;
            }
            *left -= 1;
            true
        };
        self.backward.iter().filter(|(_, work)| !work.is_backward && repeats(work)).map(|&(place, _)| place).collect()
    }
}
