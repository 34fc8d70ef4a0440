//! The W&B run that stands beside a trainer's: its id, its labels and its config.

use serde_json::{Map, Value, json};

use super::history::{self, unwrapped};
use crate::hub::host_name;
use crate::ledger::RunInfo;
use crate::text::shortened;

/// The key of the config that marks a run as the daemon's own.
const MARK: &str = "mfud_run";
const NOTES: &str = "Written by mfud. The figures are those of the node that holds rank 0, not of the whole job.";
const MAX_NAME_BYTES: usize = 100;

#[derive(Debug, PartialEq)]
pub struct Sibling {
    pub run: String,
    group: String,
    info: RunInfo,
}

impl Sibling {
    pub fn new(run: &str, info: &RunInfo, default_group: Option<&str>) -> Sibling {
        let group = info.group.as_deref().or(default_group).map_or_else(|| shortened(run, MAX_NAME_BYTES), Into::into);
        Sibling { run: run.into(), group, info: info.clone() }
    }

    pub fn id(&self) -> String {
        id(&self.run, &self.group)
    }

    /// The variables of `UpsertBucket`. Labels go with the first alone, so that edits made in W&B stay.
    pub fn variables(&self, is_new: bool) -> Value {
        let mut variables = json!({"host": host_name(), "config": self.config().to_string()});
        if is_new {
            variables["groupName"] = self.group.as_str().into();
            variables["jobType"] = "mfud".into();
            variables["displayName"] =
                format!("{} (mfud, node of rank 0)", shortened(&self.run, MAX_NAME_BYTES)).into();
            variables["notes"] = NOTES.into();
            variables["tags"] = ["mfud"].into_iter().chain(self.info.simulated.then_some("simulated")).collect();
        }
        variables
    }

    fn config(&self) -> Value {
        let info = serde_json::to_value(&self.info).unwrap_or_default();
        let ours = json!({MARK: self.run, "scope": "node", "host": host_name(), "_wandb": {"m": axes()}});
        let entries = [&info, &ours].into_iter().filter_map(Value::as_object).flatten();
        let known = entries.filter(|(_, value)| !value.is_null());
        known.map(|(key, value)| (key.clone(), json!({"value": value}))).collect::<Map<_, _>>().into()
    }
}

/// Whether a run that the server already has was made by something else.
pub fn is_foreign(found: &Value) -> bool {
    unwrapped(&found["config"]).as_object().is_some_and(|config| !config.is_empty() && !config.contains_key(MARK))
}

/// The same in every daemon and version, which is what resumes a run. Names are any text, and ids may not be.
pub(super) fn id(run: &str, group: &str) -> String {
    const FNV_BASIS: u64 = 0xcbf2_9ce4_8422_2325;
    const FNV_PRIME: u64 = 0x100_0000_01b3;
    // No UTF-8 text has the byte between the two.
    let bytes = run.bytes().chain([0xff]).chain(group.bytes());
    let hash = bytes.fold(FNV_BASIS, |hash, byte| (hash ^ u64::from(byte)).wrapping_mul(FNV_PRIME));
    format!("mfud-{hash:016x}")
}

/// What `define_metric` sends: 1 is a name, 5 the place of its axis in this list, 6 its options, 7 its summaries.
fn axes() -> Value {
    const STEP_SYNC: u8 = 1;
    const DEFINED: u8 = 3;
    let plotted = history::keys().map(|key| json!({"1": key, "5": 1, "6": [STEP_SYNC, DEFINED], "7": []}));
    [json!({"1": history::STEP, "6": [DEFINED], "7": []})].into_iter().chain(plotted).collect()
}
