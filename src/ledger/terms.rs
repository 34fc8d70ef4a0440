//! Bounds the terms of costs that ranks keep: a few for each model, and one for each distinct attention mask.

use std::sync::Arc;

/// What each hello may have by itself. A family's model has fewer than ten.
const LOT: usize = 256;
/// For the hellos that have more, together: about 10 MiB.
const SPARE_LOTS: usize = 1024;

/// Each lot in use holds a reference to it, and so comes back when its rank is forgotten.
#[derive(Debug, Default)]
pub struct SpareTerms(Arc<()>);

#[derive(Clone, Debug)]
pub struct Lots {
    _references: Vec<Arc<()>>,
}

/// How many more terms the models of one hello can have without another lot.
pub struct OwnTerms(usize);

impl Default for OwnTerms {
    fn default() -> Self {
        OwnTerms(LOT)
    }
}

impl OwnTerms {
    /// Makes room for so many `terms`, if there is any. The result is to be kept as long as they are.
    pub fn take(&mut self, terms: usize, spare: &SpareTerms) -> Option<Lots> {
        let lots = terms.saturating_sub(self.0).div_ceil(LOT);
        let in_use = Arc::strong_count(&spare.0) - 1;
        (in_use + lots <= SPARE_LOTS).then(|| {
            self.0 = self.0 + lots * LOT - terms;
            Lots { _references: vec![spare.0.clone(); lots] }
        })
    }
}
