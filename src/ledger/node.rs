//! What the ledger knows apart from runs: the daemon's settings, the node's devices, and the costs of models.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::devices::{Inventory, Peaks, Placement};
use super::pricer::Pricer;
use crate::model::Model;
use crate::peak::{CustomDevice, PeakTable};
use crate::protocol::Hello;

/// The settings that enter a figure. They are an input like any other, so that a journal replays with them.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Settings {
    /// For ranks that name no model: a config, or a preset's name.
    pub model: Option<Value>,
    pub peak_tflops: Option<f64>,
    pub peaks: Vec<CustomDevice>,
    pub expect_mfu: Option<f64>,
    /// Seconds of training after which a regression's level becomes the baseline. `None` is never.
    pub accept_after: Option<f64>,
    pub stall_after: f64,
    pub linger: f64,
}

impl Default for Settings {
    fn default() -> Self {
        Settings {
            model: None,
            peak_tflops: None,
            peaks: Vec::new(),
            expect_mfu: None,
            accept_after: Some(6.0 * 3600.0),
            stall_after: 60.0,
            linger: 60.0,
        }
    }
}

#[derive(Debug, Default)]
pub struct Node {
    pub settings: Settings,
    pub inventory: Inventory,
    pub pricer: Pricer,
    table: PeakTable,
}

impl Node {
    /// Applies all of the settings, or none.
    pub fn configure(&mut self, settings: &Settings) -> Result<(), String> {
        let model = settings.model.as_ref().map(Model::from_value).transpose().map_err(|e| format!("`model`: {e}"))?;
        self.table = PeakTable::with_custom(&settings.peaks).map_err(|error| format!("`peaks`: {error}"))?;
        self.pricer.set_daemon_model(model);
        self.settings = settings.clone();
        Ok(())
    }

    pub fn place(&self, hello: &Hello) -> Placement {
        let peaks = Peaks { table: &self.table, daemon_tflops: self.settings.peak_tflops };
        self.inventory.place(&hello.device, &hello.precision, &peaks)
    }
}
