//! Turns the models of hellos into costs, once for each distinct config.

use std::collections::HashMap;
use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::pricing::{Caveats, Pricing};
use super::unavailable::{Assumption, Reason, Unavailable};
use crate::json::Text;
use crate::model::{Cost, Model, ModelError, Recompute};
use crate::protocol::{Hello, Workload};

/// What a model's config comes to.
#[derive(Debug)]
pub struct Counted {
    pub cost: Cost,
    pub model_type: String,
    pub caveats: Caveats,
    pub assumed: Option<Assumption>,
}

pub type Count = Arc<Result<Counted, Unavailable>>;

/// Remembers each count for as long as someone holds it. Copies share that memory, so whoever prices a hello before
/// locking the ledger, and keeps the result, leaves the ledger only a look-up.
#[derive(Clone, Debug, Default)]
pub struct Pricer(Arc<Mutex<Memory>>);

#[derive(Debug, Default)]
struct Memory {
    daemon_model: Option<Arc<Model>>,
    /// Changes with the daemon's model, so that counts of an earlier one are not found.
    generation: u64,
    hasher: RandomState,
    counts: HashMap<u64, Weak<Result<Counted, Unavailable>>>,
}

impl Pricer {
    pub fn price(&self, hello: &Hello) -> Pricing {
        Pricing::new(hello, self)
    }

    pub(super) fn set_daemon_model(&self, model: Option<Model>) {
        let mut memory = self.0.lock();
        memory.daemon_model = model.map(Arc::new);
        memory.generation += 1;
    }

    /// The count of the workload's own model, else of the daemon's. `None` if there is neither.
    pub(super) fn count(&self, workload: &Workload, recompute: Recompute) -> Option<Count> {
        let memory = self.0.lock();
        let texts = [&workload.model, &workload.lora].map(|text| text.as_ref().map(Text::as_str));
        let key = memory.hasher.hash_one((texts, workload.mode as u8, recompute as u8, memory.generation));
        if let Some(known) = memory.counts.get(&key).and_then(Weak::upgrade) {
            return Some(known);
        }
        let daemon_model = memory.daemon_model.clone();
        drop(memory);

        let model = match &workload.model {
            Some(config) => Model::from_value(&config.to_value()).map(Arc::new),
            None => Ok(daemon_model?),
        };
        let counted = model.and_then(|model| count(&model, workload, recompute));
        let count = Arc::new(counted.map_err(|error| Reason::UnknownModel.because(error.to_string())));
        let mut memory = self.0.lock();
        memory.counts.retain(|_, count| count.strong_count() > 0);
        memory.counts.insert(key, Arc::downgrade(&count));
        Some(count)
    }
}

fn count(model: &Model, workload: &Workload, recompute: Recompute) -> Result<Counted, ModelError> {
    model.check_priced_by_tokens()?;
    let lora = model.lora(workload.lora.as_ref().map(Text::to_value).as_ref())?;
    let (lora, is_complete) = model.corrected(lora)?;
    Ok(Counted {
        assumed: (!is_complete).then_some(Assumption::AllTrained),
        cost: model.cost(workload.mode, lora.as_ref(), recompute),
        model_type: model.model_type().into(),
        caveats: Caveats { uncounted: model.uncounted().into(), config_defaults: model.assumed().into() },
    })
}
