//! Which matrices a PEFT config adapts, trains or leaves frozen.

use regex_lite::{Regex, RegexBuilder};
use serde_json::Value;

use super::config::{Config, Dialect};
use super::error::{ModelError, Result, shown};
use super::graph::{Block, Matrix, Product, Role};

/// Options whose cost is not that of plain LoRA.
const UNSUPPORTED: &[&str] = &[
    "use_dora",
    "use_qalora",
    "use_bdlora",
    "target_parameters",
    "layer_replication",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
];
const MAX_PATTERN_BYTES: usize = 2048;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Tuning {
    Frozen,
    Trained,
    Adapted { rank: u64 },
}

#[derive(Clone, Debug)]
pub struct Lora {
    rank: u64,
    ranks: Vec<(Regex, u64)>,
    targets: Modules,
    excluded: Modules,
    /// Modules that are trained whole.
    saved: Vec<String>,
    layers: Option<Vec<u64>>,
}

#[derive(Clone, Debug)]
enum Modules {
    AllLinear,
    /// Each matches the end of a module's dotted name.
    Names(Vec<String>),
    Pattern(Regex),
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
            ranks: ranks(&config)?,
            targets: Modules::new(&config, "target_modules")?,
            excluded: Modules::new(&config, "exclude_modules")?,
            saved,
            layers: layers(&config)?,
        };
        if lora.parameters(blocks) == 0 {
            return Err(config.invalid("target_modules", &format!("`all-linear`, or among {}", offered(blocks))));
        }
        Ok(lora)
    }

    pub fn tuning(&self, block: &Block, product: &Product) -> Tuning {
        let Some(matrix) = &product.matrix else { return Tuning::Frozen };
        let name = format!("{}{}", block.path, matrix.name);
        if self.saved.iter().any(|saved| name.split('.').any(|part| part == saved) || ends_with(&name, saved)) {
            return Tuning::Trained;
        }
        let in_layers = self.layers.as_ref().is_none_or(|layers| block.layer.is_some_and(|at| layers.contains(&at)));
        if !in_layers || !self.targets.contain(&name, matrix) || self.excluded.contain(&name, matrix) {
            return Tuning::Frozen;
        }
        let own = self.ranks.iter().find(|(pattern, _)| pattern.is_match(&name));
        Tuning::Adapted { rank: own.map_or(self.rank, |(_, rank)| *rank) }
    }

    /// The size of the adapters.
    pub fn parameters(&self, blocks: &[Block]) -> u128 {
        let products = blocks.iter().flat_map(|block| block.products.iter().map(move |product| (block, product)));
        let adapter = |(block, product): (&Block, &Product)| match (self.tuning(block, product), &product.matrix) {
            (Tuning::Adapted { rank }, Some(matrix)) => {
                u128::from(rank) * u128::from(matrix.inputs + matrix.outputs) * u128::from(matrix.copies)
            }
            _ => 0,
        };
        products.map(adapter).sum()
    }
}

impl Modules {
    fn new(config: &Config, key: &'static str) -> Result<Self> {
        Ok(match config.get(key).and_then(Value::as_str) {
            Some(text) if text.eq_ignore_ascii_case("all-linear") => Self::AllLinear,
            Some(text) => Self::Pattern(pattern(config, key, &format!("^(?:{text})$"))?),
            None => Self::Names(names(config, key)?),
        })
    }

    fn contain(&self, name: &str, matrix: &Matrix) -> bool {
        match self {
            _ if matrix.role == Role::Parameter => false,
            Self::AllLinear => matrix.role == Role::Linear,
            Self::Names(names) => names.iter().any(|end| ends_with(name, end)),
            Self::Pattern(pattern) => pattern.is_match(name),
        }
    }
}

fn ends_with(name: &str, end: &str) -> bool {
    name.strip_suffix(end).is_some_and(|rest| rest.is_empty() || rest.ends_with('.'))
}

fn names(config: &Config, key: &'static str) -> Result<Vec<String>> {
    let names = config.list(key)?.unwrap_or_default().iter().map(|name| name.as_str().map(String::from));
    names.collect::<Option<_>>().ok_or_else(|| config.invalid(key, "a list of module names"))
}

fn pattern(config: &Config, key: &'static str, text: &str) -> Result<Regex> {
    let built = (text.len() <= MAX_PATTERN_BYTES).then(|| RegexBuilder::new(text).size_limit(1 << 16).build().ok());
    built.flatten().ok_or_else(|| config.invalid(key, "a short regular expression without look-around"))
}

fn ranks(config: &Config) -> Result<Vec<(Regex, u64)>> {
    const KEY: &str = "rank_pattern";
    let Some(value) = config.get(KEY) else { return Ok(Vec::new()) };
    let invalid = || config.invalid(KEY, "an object of at most 512 module names and their ranks");
    let entry = |(name, rank): (&String, &Value)| {
        let rank = rank.as_u64().filter(|rank| (1..=1 << 20).contains(rank)).ok_or_else(invalid)?;
        Ok((pattern(config, KEY, &format!(r"^(?:.*\.)?(?:{name})$"))?, rank))
    };
    value.as_object().filter(|ranks| ranks.len() <= 512).ok_or_else(invalid)?.iter().map(entry).collect()
}

fn layers(config: &Config) -> Result<Option<Vec<u64>>> {
    const KEY: &str = "layers_to_transform";
    if let Some(layer) = config.get(KEY).and_then(Value::as_u64) {
        return Ok(Some(vec![layer]));
    }
    let Some(items) = config.list(KEY)?.filter(|items| !items.is_empty()) else { return Ok(None) };
    let layers = items.iter().map(Value::as_u64).collect::<Option<_>>();
    layers.map(Some).ok_or_else(|| config.invalid(KEY, "a layer's number, or a list of them"))
}

/// The last parts of the names that can be adapted.
fn offered(blocks: &[Block]) -> String {
    let matrices = blocks.iter().flat_map(|block| &block.products).filter_map(|product| product.matrix.as_ref());
    let names = matrices.filter(|matrix| matrix.role == Role::Linear).filter_map(|it| it.name.rsplit('.').next());
    let names: std::collections::BTreeSet<_> = names.collect();
    names.into_iter().take(20).map(shown).collect::<Vec<_>>().join(", ")
}
