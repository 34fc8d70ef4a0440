//! Reads the observer's JSON one node at a time, and keeps a few numbers of each.

use std::cell::Cell;
use std::collections::{BTreeSet, HashMap};
use std::fmt;
use std::io::{self, BufReader, Read};

use serde::Deserialize;
use serde::de::{self, DeserializeSeed, IgnoredAny, MapAccess, SeqAccess, Visitor};
use serde_json::value::RawValue;

use super::arguments::{Arguments, Call};
use super::formulas::{self, Work};
use super::{MAX_BYTES, MAX_COUNTED, MAX_NODE_BYTES, MAX_NODES, TraceError, weights};

const BACKWARD_SCOPE: u64 = 1;
const USER_SCOPE: u64 = 7;
const MAX_NAME_CHARS: usize = 100;

pub struct Node {
    /// Rises in the order in which nodes begin.
    pub id: u64,
    pub thread: u64,
    /// The thread and number of an autograd node: the next to be made or, for `Kind::Backward`, the one that runs.
    /// One of PyTorch's own operators has it only while gradients are on.
    pub sequence: Option<(u64, u64)>,
    pub is_aten: bool,
    pub kind: Kind,
}

pub enum Kind {
    Marker(u32),
    Optimizer,
    /// The engine's turn for one autograd node: its hooks, and the node itself.
    Evaluate,
    Backward,
    /// A tensor subclass takes over the operator above.
    Subclass,
    /// A dispatch mode does.
    Mode,
    Counted(Box<Work>),
    /// Attention that is made of ordinary products. It may also hold projections, which are not batched.
    Unfused {
        attention: Box<Work>,
        has_projections: bool,
    },
    Unknown(Box<str>),
    Other,
}

#[derive(Default)]
pub struct Recording {
    /// In the order in which they ended.
    pub nodes: Vec<Node>,
    pub gradients: Vec<Vec<u64>>,
    /// The shapes of tensors that were used as `weights::table` describes.
    pub tables: BTreeSet<Vec<u64>>,
    counted: usize,
    /// By storage, results that count only if something reads them: the place of their node, and their FLOPs.
    unread: HashMap<u64, (usize, f64)>,
}

#[derive(Deserialize)]
struct Written {
    id: u64,
    name: String,
    inputs: Box<RawValue>,
    outputs: Box<RawValue>,
    attrs: Vec<Attribute>,
}

#[derive(Deserialize)]
struct Attribute {
    name: AttributeName,
    value: Box<RawValue>,
}

#[derive(Deserialize, PartialEq)]
#[serde(field_identifier, rename_all = "snake_case")]
enum AttributeName {
    SeqId,
    Scope,
    Tid,
    FwTid,
    OpSchema,
    #[serde(other)]
    Other,
}

impl Written {
    fn attribute(&self, name: AttributeName) -> &str {
        self.attrs.iter().find(|attribute| attribute.name == name).map_or("", |attribute| attribute.value.get())
    }

    fn number(&self, name: AttributeName) -> Option<u64> {
        self.attribute(name).parse().ok()
    }

    fn parse(&self, arguments: &RawValue) -> Result<Arguments, TraceError> {
        serde_json::from_str(arguments.get())
            .map_err(|_| TraceError::Damaged(format!("node {} has no lists of values, shapes and types", self.id)))
    }

    fn kind(&self) -> Result<Kind, TraceError> {
        let (name, scope) = (self.name.as_str(), self.number(AttributeName::Scope));
        let unknown = || Kind::Unknown(name.chars().take(MAX_NAME_CHARS).collect::<String>().into());
        if let Some(formula) = formulas::find(name) {
            let (inputs, outputs) = (&self.parse(&self.inputs)?, &self.parse(&self.outputs)?);
            let has_projections = name == "aten::_native_multi_head_attention";
            return Ok(
                match formula(&Call { name, schema: self.attribute(AttributeName::OpSchema), inputs, outputs }) {
                    _ if inputs.are_meta() => Kind::Other,
                    Some(work) if has_projections || name.ends_with("attention_math") => {
                        Kind::Unfused { attention: work.into(), has_projections }
                    }
                    Some(work) => Kind::Counted(work.into()),
                    None => unknown(),
                },
            );
        }
        if let Some(number) = name.strip_prefix("mfud::call#") {
            let damage = |_| TraceError::Damaged(format!("the marker in node {} has no call's number", self.id));
            return number.parse().map(Kind::Marker).map_err(damage);
        }
        Ok(match name {
            _ if scope == Some(BACKWARD_SCOPE) => Kind::Backward,
            _ if name.starts_with("autograd::engine::evaluate_function") => Kind::Evaluate,
            _ if name.starts_with("Optimizer.step#") => Kind::Optimizer,
            "PythonSubclass" => Kind::Subclass,
            "PythonDispatchMode" => Kind::Mode,
            // Users and FSDP name their scopes after modules, such as `self_attn`.
            _ if scope != Some(USER_SCOPE) && formulas::suggests_work(name) => unknown(),
            _ => Kind::Other,
        })
    }
}

fn check(count: usize, limit: usize, what: &'static str) -> Result<(), TraceError> {
    if count > limit { Err(TraceError::TooLarge { limit: limit as u64, what }) } else { Ok(()) }
}

impl Recording {
    fn add(&mut self, written: &Written) -> Result<(), TraceError> {
        let no_thread = || TraceError::Damaged(format!("node {} has no `tid`", written.id));
        let (thread, kind) = (written.number(AttributeName::Tid).ok_or_else(no_thread)?, written.kind()?);
        if !self.unread.is_empty() {
            self.note_reads(written)?;
        }
        if let Kind::Counted(work) = &kind {
            for &(result, flops) in &work.if_needed {
                let storage = written.parse(&written.outputs)?.storage(result);
                self.unread.extend(storage.map(|storage| (storage, (self.nodes.len(), flops))));
            }
        }
        if written.name == "torch::autograd::AccumulateGrad" {
            self.gradients.extend(written.parse(&written.inputs)?.shape(0).filter(|shape| shape.len() > 1));
        }
        if weights::TABLE_USES.contains(&written.name.as_str()) && self.tables.len() < MAX_COUNTED {
            self.tables.extend(weights::table(&written.name, &written.parse(&written.inputs)?));
        }
        self.counted += usize::from(matches!(kind, Kind::Counted(_) | Kind::Unfused { .. }));
        let maker = if matches!(kind, Kind::Backward) { written.number(AttributeName::FwTid) } else { Some(thread) };
        let sequence = maker.zip(written.number(AttributeName::SeqId));
        self.nodes.push(Node { id: written.id, thread, sequence, is_aten: written.name.starts_with("aten::"), kind });
        check(self.nodes.len(), MAX_NODES, "nodes")?;
        check(self.counted, MAX_COUNTED, "products")?;
        check(self.gradients.len(), MAX_COUNTED, "gradients")
    }

    fn note_reads(&mut self, written: &Written) -> Result<(), TraceError> {
        for storage in written.parse(&written.inputs)?.storages() {
            if let Some((place, flops)) = self.unread.remove(&storage)
                && let Kind::Counted(work) = &mut self.nodes[place].kind
            {
                work.flops += flops;
            }
        }
        // A result that lies where an unread one lay shows that it was dropped.
        written.parse(&written.outputs)?.storages().for_each(|storage| _ = self.unread.remove(&storage));
        Ok(())
    }
}

pub fn read(json: impl Read) -> Result<Recording, TraceError> {
    let (progress, mut recording) = (Progress::default(), Recording::default());
    let mut parser = serde_json::Deserializer::from_reader(BufReader::new(Capped { json, progress: &progress }));
    let document = Document(Nodes { recording: &mut recording, progress: &progress });
    match de::Deserializer::deserialize_map(&mut parser, document).and_then(|()| parser.end()) {
        Ok(()) => Ok(recording),
        Err(error) => Err(progress.refusal.take().unwrap_or_else(|| match error {
            _ if error.is_eof() => TraceError::CutShort,
            _ if error.is_io() => TraceError::Unreadable(error.into()),
            _ => TraceError::Damaged(error.to_string().chars().take(2 * MAX_NAME_CHARS).collect()),
        })),
    }
}

/// What the reader and the visitors share, with the parser between them.
#[derive(Default)]
struct Progress {
    bytes: Cell<u64>,
    bytes_at_last_node: Cell<u64>,
    /// The parser passes errors on only as text.
    refusal: Cell<Option<TraceError>>,
}

struct Capped<'a, R> {
    json: R,
    progress: &'a Progress,
}

impl<R: Read> Read for Capped<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.json.read(buffer)?;
        let bytes = self.progress.bytes.get() + count as u64;
        self.progress.bytes.set(bytes);
        let (limit, what) = match bytes - self.progress.bytes_at_last_node.get() {
            _ if bytes > MAX_BYTES => (MAX_BYTES, "bytes"),
            in_node if in_node > MAX_NODE_BYTES => (MAX_NODE_BYTES, "bytes in one node"),
            _ => return Ok(count),
        };
        self.progress.refusal.set(Some(TraceError::TooLarge { limit, what }));
        Err(io::ErrorKind::FileTooLarge.into())
    }
}

struct Document<'a>(Nodes<'a>);

impl<'de> Visitor<'de> for Document<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("an object with `nodes`")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut fields: A) -> Result<(), A::Error> {
        let mut nodes = Some(self.0);
        while let Some(key) = fields.next_key::<String>()? {
            match nodes.take_if(|_| key == "nodes") {
                Some(nodes) => fields.next_value_seed(nodes)?,
                None => _ = fields.next_value::<IgnoredAny>()?,
            }
        }
        nodes.map_or(Ok(()), |_| Err(de::Error::missing_field("nodes")))
    }
}

struct Nodes<'a> {
    recording: &'a mut Recording,
    progress: &'a Progress,
}

impl<'de> DeserializeSeed<'de> for Nodes<'_> {
    type Value = ();

    fn deserialize<D: de::Deserializer<'de>>(self, parser: D) -> Result<(), D::Error> {
        parser.deserialize_seq(self)
    }
}

impl<'de> Visitor<'de> for Nodes<'_> {
    type Value = ();

    fn expecting(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str("a list of nodes")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut nodes: A) -> Result<(), A::Error> {
        while let Some(written) = nodes.next_element()? {
            self.progress.bytes_at_last_node.set(self.progress.bytes.get());
            if let Err(refusal) = self.recording.add(&written) {
                self.progress.refusal.set(Some(refusal));
                return Err(de::Error::custom("refused"));
            }
        }
        Ok(())
    }
}
