//! Which matrices a PEFT config adapts, trains or leaves frozen.

use std::collections::{BTreeMap, BTreeSet};

use regex_lite::{Regex, RegexBuilder};
use serde_json::Value;

use super::config::{Config, Dialect};
use super::error::{ModelError, Result};
use super::graph::{Block, Matrix, Role};

/// Options whose cost is not that of plain LoRA.
const UNSUPPORTED: &[&str] = &[
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];
/// Every pattern is tried on every matrix of the model, so they have to be few and small.
const MAX_PATTERN_BYTES: usize = 1 << 15;
const MAX_RANK_PATTERNS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tuning {
    Frozen,
    Trained,
    Adapted { rank: u64 },
}

#[derive(Clone, Debug)]
pub struct Lora {
    rank: u64,
    ranks: Ranks,
    targets: Modules,
    /// Bare parameters to adapt, such as stacked experts.
    parameters: BTreeSet<String>,
    excluded: Modules,
    /// Modules that are trained whole.
    saved: BTreeSet<String>,
    layers: Option<BTreeSet<u64>>,
}

#[derive(Clone, Debug)]
enum Modules {
    AllLinear,
    /// Each matches the end of a module's dotted name.
    Names(BTreeSet<String>),
    Pattern(Regex),
}

/// Ranks other than the common one.
#[derive(Clone, Debug, Default)]
struct Ranks {
    by_name: BTreeMap<String, u64>,
    by_pattern: Vec<(Regex, u64)>,
}

impl Lora {
    pub fn new(value: &Value, blocks: &[Block]) -> Result<Self> {
        let example = r#"`lora` must be an object such as {"r":16,"target_modules":["q_proj","v_proj"]}"#;
        let config = Config::new(value.as_object().ok_or(ModelError::new(example))?, Dialect::PLAIN, "lora.");
        if let Some(key) = UNSUPPORTED.iter().find(|key| config.is_on(key)) {
            return Err(config.unsupported(key));
        }
        if config.text("peft_type")?.is_some_and(|kind| !kind.eq_ignore_ascii_case("lora")) {
            return Err(config.unsupported("peft_type"));
        }
        let mut saved = names(&config, "modules_to_save")?;
        if matches!(config.text("task_type")?, Some("SEQ_CLS" | "TOKEN_CLS" | "QUESTION_ANS")) {
            saved.extend(["classifier", "score", "qa_outputs"].map(String::from));
        }
        let lora = Self {
            rank: config.size("r")?,
            ranks: Ranks::new(&config)?,
            targets: Modules::new(&config, "target_modules")?,
            parameters: names(&config, "target_parameters")?,
            excluded: Modules::new(&config, "exclude_modules")?,
            saved,
            layers: layers(&config)?,
        };
        let adapts = |block| Block::matrices(block).any(|it| matches!(lora.tuning(block, it), Tuning::Adapted { .. }));
        if !blocks.iter().any(adapts) {
            return Err(config.invalid("target_modules", &format!("`all-linear`, or among {}", offered(blocks))));
        }
        Ok(lora)
    }

    pub fn tuning(&self, block: &Block, matrix: &Matrix) -> Tuning {
        let name = format!("{}{}", block.path, matrix.name);
        if name.split('.').chain(endings(&name)).any(|part| self.saved.contains(part)) {
            return Tuning::Trained;
        }
        let in_layers = self.layers.as_ref().is_none_or(|layers| block.layer.is_some_and(|at| layers.contains(&at)));
        let weight = format!("{name}.weight");
        let adapters = if endings(&name).chain(endings(&weight)).any(|end| self.parameters.contains(end)) {
            1
        } else if in_layers && !self.excluded.contain(&name, false) {
            self.targeted(&name, matrix.role)
        } else {
            0
        };
        match adapters {
            0 => Tuning::Frozen,
            _ => Tuning::Adapted { rank: self.ranks.of(&name).unwrap_or(self.rank * adapters) },
        }
    }

    /// How many targets name the matrix. PEFT gives one that has replaced two modules the rank of both.
    fn targeted(&self, name: &str, role: Role) -> u64 {
        let Role::Parameter(formerly) = role else { return self.targets.contain(name, role == Role::Linear).into() };
        let parent = name.rsplit_once('.').map_or("", |(parent, _)| parent);
        formerly.iter().filter(|former| self.targets.contain(&format!("{parent}.{former}"), true)).count() as u64
    }

    /// The parameters that the adapters add to a block, all of them and those that a token meets, and the number of
    /// parameters that are trained.
    pub fn parameters(&self, block: &Block) -> [u128; 3] {
        let mut sums = [0; 3];
        for matrix in block.matrices() {
            let each = match self.tuning(block, matrix) {
                Tuning::Frozen => 0,
                Tuning::Adapted { rank } => u128::from(rank) * u128::from(matrix.inputs + matrix.outputs),
                Tuning::Trained => {
                    sums[2] += Matrix { tied: false, ..matrix.clone() }.parameters_of_one() * u128::from(matrix.copies);
                    0
                }
            };
            for (sum, copies) in sums.iter_mut().zip([matrix.copies, matrix.active, matrix.copies]) {
                *sum += each * u128::from(copies);
            }
        }
        sums
    }
}

impl Modules {
    fn new(config: &Config, key: &'static str) -> Result<Self> {
        Ok(match config.get(key).and_then(Value::as_str) {
            Some(text) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(text) => Self::Pattern(pattern(config, key, &format!("^(?:{text})$"), MAX_PATTERN_BYTES)?),
            None => Self::Names(names(config, key)?),
        })
    }

    fn contain(&self, name: &str, linear: bool) -> bool {
        match self {
            Self::AllLinear => linear,
            Self::Names(names) => endings(name).any(|end| names.contains(end)),
            Self::Pattern(pattern) => pattern.is_match(name),
        }
    }
}

impl Ranks {
    fn new(config: &Config) -> Result<Self> {
        const KEY: &str = "rank_pattern";
        let mut ranks = Self::default();
        let Some(value) = config.get(KEY) else { return Ok(ranks) };
        let wanted = format!("an object of module names, or at most {MAX_RANK_PATTERNS} patterns, and their ranks");
        let invalid = || config.invalid(KEY, &wanted);
        for (name, rank) in value.as_object().ok_or_else(invalid)? {
            let rank = rank.as_u64().filter(|rank| (1..=1 << 20).contains(rank)).ok_or_else(invalid)?;
            if name.chars().all(|c| c.is_alphanumeric() || "._".contains(c)) {
                ranks.by_name.insert(name.clone(), rank);
            } else if ranks.by_pattern.len() < MAX_RANK_PATTERNS {
                let text = format!(r"^(?:.*\.)?(?:{name})$");
                ranks.by_pattern.push((pattern(config, KEY, &text, MAX_PATTERN_BYTES / MAX_RANK_PATTERNS)?, rank));
            } else {
                return Err(invalid());
            }
        }
        Ok(ranks)
    }

    fn of(&self, name: &str) -> Option<u64> {
        let by_pattern = || self.by_pattern.iter().find(|(pattern, _)| pattern.is_match(name)).map(|(_, rank)| *rank);
        endings(name).find_map(|end| self.by_name.get(end).copied()).or_else(by_pattern)
    }
}

/// `a.b.c`, `b.c` and `c`.
fn endings(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |rest| rest.split_once('.').map(|(_, rest)| rest))
}

fn names(config: &Config, key: &'static str) -> Result<BTreeSet<String>> {
    let names = config.list(key)?.unwrap_or_default().iter().map(|name| name.as_str().map(String::from));
    names.collect::<Option<_>>().ok_or_else(|| config.invalid(key, "a list of module names"))
}

fn pattern(config: &Config, key: &'static str, text: &str, limit: usize) -> Result<Regex> {
    let built = (text.len() <= limit).then(|| RegexBuilder::new(text).size_limit(limit).build().ok());
    built.flatten().ok_or_else(|| config.invalid(key, "a short regular expression without look-around"))
}

fn layers(config: &Config) -> Result<Option<BTreeSet<u64>>> {
    const KEY: &str = "layers_to_transform";
    if let Some(layer) = config.get(KEY).and_then(Value::as_u64) {
        return Ok(Some([layer].into()));
    }
    let Some(items) = config.list(KEY)?.filter(|items| !items.is_empty()) else { return Ok(None) };
    let layers = items.iter().map(Value::as_u64).collect::<Option<_>>();
    layers.map(Some).ok_or_else(|| config.invalid(KEY, "a layer's number, or a list of them"))
}

/// The last parts of the names that can be adapted.
fn offered(blocks: &[Block]) -> String {
    let linear = blocks.iter().flat_map(Block::matrices).filter(|matrix| matrix.role == Role::Linear);
    let names: BTreeSet<_> = linear.filter_map(|matrix| endings(&matrix.name).last()).collect();
    names.into_iter().collect::<Vec<_>>().join(", ")
}
