//! Which matrices a PEFT config adapts, trains or leaves frozen.

use std::collections::{BTreeSet, HashMap};

use fancy_regex::{Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::config::{Config, KeyAliases};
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
const MAX_PATTERN_BYTES: usize = 1 << 15;
const MAX_COMPILED_BYTES: usize = 1 << 20;
/// For one module's name. Only a pattern with look-around or back-references backtracks at all.
const MAX_BACKTRACKS: usize = 20_000;
const MAX_RANK_PATTERNS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tuning {
    Frozen,
    Trained,
    Adapted { rank: u64 },
}

/// The tuning of each matrix of one model, by its dotted name.
#[derive(Clone, Debug)]
pub struct Lora(HashMap<String, Tuning>);

/// A PEFT config.
struct Settings<'a> {
    rank: u64,
    ranks: Ranks<'a>,
    targets: Modules<'a>,
    /// Bare parameters to adapt, such as stacked experts.
    parameters: BTreeSet<&'a str>,
    excluded: Modules<'a>,
    /// Modules that are trained whole.
    saved: BTreeSet<&'a str>,
    layers: Option<BTreeSet<u64>>,
}

enum Modules<'a> {
    AllLinear,
    /// Each matches the end of a module's dotted name.
    Names(BTreeSet<&'a str>),
    Pattern(Pattern),
}

struct Pattern {
    /// The setting that it came from.
    key: String,
    regex: Regex,
}

/// Ranks other than the common one.
#[derive(Default)]
struct Ranks<'a> {
    by_name: Option<&'a Map<String, Value>>,
    by_pattern: Vec<(Pattern, u64)>,
}

impl Lora {
    pub fn new(json: &Value, blocks: &[Block]) -> Result<Self> {
        let example = r#"`lora` must be an object such as {"r":16,"target_modules":["q_proj","v_proj"]}"#;
        let config = Config::new(json.as_object().ok_or(ModelError::new(example))?, KeyAliases::PLAIN, "lora.");
        let settings = Settings::new(&config)?;
        let mut tunings = HashMap::new();
        for block in blocks {
            for matrix in block.matrices() {
                let name = dotted_name(block, matrix);
                let tuning = settings.tuning(&name, block.layer, matrix.role)?;
                tunings.insert(name, tuning);
            }
        }
        if !tunings.values().any(|tuning| matches!(tuning, Tuning::Adapted { .. })) {
            return Err(config.invalid("target_modules", &format!("`all-linear`, or among {}", offered(blocks))));
        }
        Ok(Self(tunings))
    }

    /// Freezes and trains the matrices without an adapter as `is_trained` says. Also returns whether it knew them all.
    pub(super) fn with_trained(
        lora: Option<Lora>,
        blocks: &[Block],
        is_trained: impl Fn(&str) -> Option<bool>,
    ) -> (Lora, bool) {
        let (mut tunings, mut is_complete) = (lora.map(|lora| lora.0).unwrap_or_default(), true);
        for name in blocks.iter().flat_map(|block| block.matrices().map(|matrix| dotted_name(block, matrix))) {
            let shown = is_trained(&name);
            let tuning = tunings.entry(name).or_insert(Tuning::Trained);
            match (*tuning, shown) {
                (Tuning::Adapted { .. }, _) | (Tuning::Frozen, None) => {}
                (_, Some(is_trained)) => *tuning = if is_trained { Tuning::Trained } else { Tuning::Frozen },
                (Tuning::Trained, None) => is_complete = false,
            }
        }
        (Lora(tunings), is_complete)
    }

    pub fn tuning(&self, block: &Block, matrix: &Matrix) -> Tuning {
        self.0.get(&dotted_name(block, matrix)).copied().unwrap_or(Tuning::Frozen)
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

impl<'a> Settings<'a> {
    fn new(config: &'a Config) -> Result<Self> {
        if let Some(key) = UNSUPPORTED.iter().find(|key| config.is_on(key)) {
            return Err(config.unsupported(key));
        }
        if config.text("peft_type")?.is_some_and(|kind| !kind.eq_ignore_ascii_case("lora")) {
            return Err(config.unsupported("peft_type"));
        }
        let mut saved = names(config, "modules_to_save")?;
        if matches!(config.text("task_type")?, Some("SEQ_CLS" | "TOKEN_CLS" | "QUESTION_ANS")) {
            saved.extend(["classifier", "score", "qa_outputs"]);
        }
        Ok(Self {
            rank: config.size("r")?,
            ranks: Ranks::new(config)?,
            targets: Modules::new(config, "target_modules")?,
            parameters: names(config, "target_parameters")?,
            excluded: Modules::new(config, "exclude_modules")?,
            saved,
            layers: layers(config)?,
        })
    }

    fn tuning(&self, name: &str, layer: Option<u64>, role: Role) -> Result<Tuning> {
        if name.split('.').chain(endings(name)).any(|part| self.saved.contains(part)) {
            return Ok(Tuning::Trained);
        }
        let in_layers = self.layers.as_ref().is_none_or(|layers| layer.is_some_and(|at| layers.contains(&at)));
        let weight = format!("{name}.weight");
        let adapters = if endings(name).chain(endings(&weight)).any(|end| self.parameters.contains(end)) {
            1
        } else if in_layers && !self.excluded.contain(name, false)? {
            self.targeted(name, role)?
        } else {
            0
        };
        Ok(match adapters {
            0 => Tuning::Frozen,
            _ => Tuning::Adapted { rank: self.ranks.of(name)?.unwrap_or(self.rank * adapters) },
        })
    }

    /// How many targets name the matrix. PEFT gives one that has replaced two modules the rank of both.
    fn targeted(&self, name: &str, role: Role) -> Result<u64> {
        let count = |name: &str, linear| self.targets.contain(name, linear).map(u64::from);
        let Role::Parameter(formerly) = role else { return count(name, role == Role::Linear) };
        let parent = name.rsplit_once('.').map_or("", |(parent, _)| parent);
        formerly.iter().map(|former| count(&format!("{parent}.{former}"), true)).sum()
    }
}

impl<'a> Modules<'a> {
    fn new(config: &'a Config, key: &'static str) -> Result<Self> {
        Ok(match config.get(key).and_then(Value::as_str) {
            Some(text) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(text) => Self::Pattern(Pattern::new(config, key, &format!("^(?:{text})$"))?),
            None => Self::Names(names(config, key)?),
        })
    }

    fn contain(&self, name: &str, linear: bool) -> Result<bool> {
        match self {
            Self::AllLinear => Ok(linear),
            Self::Names(names) => Ok(endings(name).any(|end| names.contains(end))),
            Self::Pattern(pattern) => pattern.matches(name),
        }
    }
}

impl<'a> Ranks<'a> {
    fn new(config: &'a Config) -> Result<Self> {
        const KEY: &str = "rank_pattern";
        let Some(value) = config.get(KEY) else { return Ok(Self::default()) };
        let wanted = format!("an object of module names, or at most {MAX_RANK_PATTERNS} patterns, and their ranks");
        let invalid = || config.invalid(KEY, &wanted);
        let (all, mut by_pattern) = (value.as_object().ok_or_else(invalid)?, Vec::new());
        for (name, rank) in all {
            let rank = rank.as_u64().filter(|rank| (1..=1 << 20).contains(rank)).ok_or_else(invalid)?;
            if name.chars().all(|c| c.is_alphanumeric() || "._".contains(c)) {
                continue;
            }
            if by_pattern.len() == MAX_RANK_PATTERNS {
                return Err(invalid());
            }
            let text = format!(r"^(?:.*\.)?(?:{name})$");
            by_pattern.push((Pattern::new(config, KEY, &text)?, rank));
        }
        Ok(Self { by_name: Some(all), by_pattern })
    }

    fn of(&self, name: &str) -> Result<Option<u64>> {
        if let Some(rank) = endings(name).find_map(|end| self.by_name?.get(end)) {
            return Ok(rank.as_u64());
        }
        for (pattern, rank) in &self.by_pattern {
            if pattern.matches(name)? {
                return Ok(Some(*rank));
            }
        }
        Ok(None)
    }
}

fn dotted_name(block: &Block, matrix: &Matrix) -> String {
    format!("{}{}", block.path, matrix.name)
}

/// `a.b.c`, `b.c` and `c`.
pub(super) fn endings(name: &str) -> impl Iterator<Item = &str> {
    std::iter::successors(Some(name), |rest| rest.split_once('.').map(|(_, rest)| rest))
}

fn names<'a>(config: &'a Config, key: &'static str) -> Result<BTreeSet<&'a str>> {
    let names = config.list(key)?.unwrap_or_default().iter().map(Value::as_str);
    names.collect::<Option<_>>().ok_or_else(|| config.invalid(key, "a list of module names"))
}

impl Pattern {
    fn new(config: &Config, key: &'static str, text: &str) -> Result<Pattern> {
        let mut builder = RegexBuilder::new(text);
        builder.backtrack_limit(MAX_BACKTRACKS).delegate_size_limit(MAX_COMPILED_BYTES);
        let regex = (text.len() <= MAX_PATTERN_BYTES).then(|| builder.build().ok()).flatten();
        let regex = regex.ok_or_else(|| config.invalid(key, "a short regular expression"))?;
        Ok(Pattern { key: config.name(key), regex })
    }

    fn matches(&self, name: &str) -> Result<bool> {
        self.regex.is_match(name).map_err(|_| {
            let key = &self.key;
            ModelError::new(format!(
                "`{key}` takes too long to match `{name}`; use a simpler pattern, or list the names"
            ))
        })
    }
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
