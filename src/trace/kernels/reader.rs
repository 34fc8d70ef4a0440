//! Reads the profiler's JSON one event at a time, and keeps a few numbers of those that tell something.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read};
use std::mem;

use flate2::bufread::MultiGzDecoder;
use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::Value;

use super::event::{Category, Event};
use super::kernel_names::KernelName;
use super::operator_names::{CallKind, OperatorName, Role};
use super::products::Product;
use super::spans::Span;
use super::window::{Window, first, unreadable};
use super::{MAX_EVENTS, MAX_NAME_BYTES, Problem};

/// The microseconds since 1970 stay below this until the year 2255.
const MAX_MICROSECONDS: f64 = 9e15;

/// An operator or an annotation, on a thread of the host.
pub struct Operator {
    pub span: Span,
    pub thread: u32,
    pub name: u32,
    /// The number of an autograd node: the next to be made or, in the backward pass, the one that runs.
    pub sequence: Option<u32>,
    /// A place in `products`, or for a collective its group.
    pub detail: Option<u32>,
}

/// A call to CUDA or HIP.
pub struct Call {
    pub span: Span,
    pub thread: u32,
    pub correlation: Option<u32>,
    pub kind: CallKind,
}

/// A kernel, a copy or a fill, on a device.
pub struct Activity {
    pub span: Span,
    pub device: u32,
    pub stream: u32,
    pub name: u32,
    pub correlation: Option<u32>,
    /// Stands for a collective's process group, and is the same on each of its ranks.
    pub group: Option<u32>,
}

/// Times are seconds since `origin`.
#[derive(Default)]
pub struct Trace {
    pub operators: Vec<Operator>,
    pub calls: Vec<Call>,
    pub activities: Vec<Activity>,
    pub operator_names: Table<OperatorName>,
    pub kernel_names: Table<KernelName>,
    pub products: Table<Option<Product>>,
    pub rank: Option<u32>,
    pub world_size: Option<u32>,
    pub devices: Vec<Device>,
    /// Microseconds since `base`.
    origin: Option<f64>,
    /// Seconds since 1970.
    base: f64,
    call_kinds: Table<Option<CallKind>>,
}

#[derive(Deserialize)]
pub struct Device {
    pub id: Option<u32>,
    pub name: Option<String>,
}

#[derive(Deserialize)]
struct Distribution {
    rank: Option<i64>,
    world_size: Option<i64>,
}

/// What was made of each different text, so that events hold only a number.
pub struct Table<T> {
    places: HashMap<Box<[u8]>, u32>,
    pub entries: Vec<T>,
    bytes: usize,
}

impl<T> Default for Table<T> {
    fn default() -> Self {
        Table { places: HashMap::new(), entries: Vec::new(), bytes: 0 }
    }
}

impl<T> Table<T> {
    pub fn get(&self, place: u32) -> &T {
        &self.entries[place as usize]
    }

    fn place(&mut self, key: &[u8], make: impl FnOnce(&str) -> T) -> Result<u32, Problem> {
        if let Some(&place) = self.places.get(key) {
            return Ok(place);
        }
        self.bytes += key.len() + mem::size_of::<T>() + 32;
        if self.bytes > MAX_NAME_BYTES {
            return Err(Problem::TooLarge { limit: MAX_NAME_BYTES as u64, what: "bytes of names and shapes" });
        }
        self.places.insert(key.into(), self.entries.len() as u32);
        self.entries.push(make(&String::from_utf8_lossy(key)));
        Ok(self.entries.len() as u32 - 1)
    }
}

impl Trace {
    /// When time 0 was, in seconds since 1970 by the host's clock.
    pub fn epoch(&self) -> f64 {
        self.base + self.origin.unwrap_or(0.0) / 1e6
    }

    fn len(&self) -> usize {
        self.operators.len() + self.calls.len() + self.activities.len()
    }

    fn add(&mut self, event: &Event) -> Result<(), Problem> {
        let (Some(start), Some(length)) = (event.start, event.length) else { return Ok(()) };
        let is_time = |microseconds: f64| (0.0..MAX_MICROSECONDS).contains(&microseconds);
        if event.category == Category::Other || !is_time(start) || !is_time(length) {
            return Ok(());
        }
        let start = start - *self.origin.get_or_insert(start);
        let span = Span { start: start / 1e6, end: (start + length) / 1e6 };
        let (thread, correlation) = (event.thread ^ event.process.rotate_left(16), event.correlation);
        match event.category {
            Category::Kernel | Category::Copy | Category::Fill => {
                let name = self.kernel_names.place(&event.name, |name| KernelName::new(name, event.category))?;
                let (device, stream) = (event.device.unwrap_or(event.process), event.thread);
                self.activities.push(Activity { span, device, stream, name, correlation, group: event.group() });
            }
            Category::Call => {
                let place = self.call_kinds.place(&event.name, CallKind::of)?;
                self.calls.extend(self.call_kinds.get(place).map(|kind| Call { span, thread, correlation, kind }));
            }
            // Of Python's functions, only the collector is wanted.
            Category::Python if !OperatorName::is_collector(&event.name) => {}
            category => {
                let name = self.operator_names.place(&event.name, |name| OperatorName::new(name, category))?;
                let known = self.operator_names.get(name);
                let detail = match known.role {
                    Role::View => return Ok(()),
                    Role::Collective => event.group(),
                    Role::Product { .. } if event.shapes.are_recorded() => {
                        let key = event.shapes.key(name);
                        Some(self.products.place(&key, |_| Product::new(&known.text, &event.shapes))?)
                    }
                    _ => None,
                };
                self.operators.push(Operator { span, thread, name, sequence: event.sequence, detail });
            }
        }
        if self.len() > MAX_EVENTS {
            return Err(Problem::TooLarge { limit: MAX_EVENTS as u64, what: "events; trace fewer steps" });
        }
        Ok(())
    }
}

pub fn read(bytes: impl Read) -> Result<Trace, Problem> {
    let mut bytes = BufReader::new(bytes);
    if bytes.fill_buf().map_err(unreadable)?.starts_with(b"\x1f\x8b") {
        parse(&mut MultiGzDecoder::new(bytes))
    } else {
        parse(&mut bytes)
    }
}

fn parse(json: &mut dyn Read) -> Result<Trace, Problem> {
    const NO_EVENTS: Problem = Problem::Foreign("it has no list `traceEvents`");
    let (mut window, mut trace, mut has_events) = (Window::new(json)?, Trace::default(), false);
    match window.peek()? {
        None => return Err(Problem::Empty),
        Some(0xfe | 0xff) => return Err(Problem::Foreign("it seems to be saved as UTF-16, not as UTF-8")),
        Some(b'[') => return Err(NO_EVENTS),
        Some(b'{') => {}
        Some(_) => return Err(Problem::Foreign("it is neither JSON nor gzipped JSON")),
    }
    window.members("{}", |window| {
        let key: String = window.value()?;
        window.mark(":")?;
        match key.as_str() {
            "traceEvents" => {
                has_events = true;
                window.members("[]", |window| {
                    window.borrowed(|bytes| Some(first(bytes)?.map(|(event, length)| (trace.add(&event), length))))?
                })?;
            }
            "deviceProperties" => trace.devices = window.value::<Option<_>>()?.unwrap_or_default(),
            "baseTimeNanoseconds" => trace.base = window.value::<Value>()?.as_f64().unwrap_or(0.0) / 1e9,
            "distributedInfo" => {
                if let Some(Distribution { rank, world_size }) = window.value()? {
                    [trace.rank, trace.world_size] = [rank, world_size].map(|it| it?.try_into().ok());
                }
            }
            _ => _ = window.value::<IgnoredAny>()?,
        }
        Ok(())
    })?;
    match window.peek()? {
        _ if !has_events => Err(NO_EVENTS),
        Some(_) => Err(window.damage("more follows its end")),
        None if trace.len() == 0 => Err(Problem::Foreign("none of its events is an operator or a kernel")),
        None => Ok(trace),
    }
}
