//! The lines of a segment, in version 1 of the format.
//!
//! Every later release must read what these types write. A field or a kind of record may be added, since readers skip
//! what they do not know; any other change needs a new version. Hellos, reports and custom peaks are stored in the form
//! that users write them in, which is as much a promise. Only a run's memory is stored as the ledger has it, and a
//! release that cannot read one goes without.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_with::skip_serializing_none;

use super::configs::without_secrets;
use crate::json::Text;
use crate::ledger::{self, ConnectionId, DeviceSample, Stack};
use crate::peak::CustomDevice;
use crate::protocol::{CallKind, Hello, Report, Workload};

pub const VERSION: u64 = 1;

/// Each `time` is in seconds since 1970, on the clock of the recording's daemon.
#[derive(Debug, Serialize, Deserialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Record {
    #[serde(rename = "mfud_journal")]
    Header(Header),
    Config(Config),
    State(State),
    Settings {
        time: f64,
        settings: Settings,
    },
    Hello {
        time: f64,
        #[serde(flatten)]
        rank: Box<ConnectedRank>,
    },
    Step {
        time: f64,
        connection: ConnectionId,
        report: Box<Report>,
    },
    Bye {
        time: f64,
        connection: ConnectionId,
    },
    Disconnect {
        time: f64,
        connection: ConnectionId,
    },
    Devices {
        time: f64,
        devices: Vec<Device>,
    },
    Stack {
        time: f64,
        connection: ConnectionId,
        stack: Stack,
    },
    Accept {
        time: f64,
        run: String,
    },
    Tracing {
        time: f64,
        run: String,
        news: ledger::Tracing,
    },
    Exit {
        time: f64,
        code: i32,
    },
    Memory {
        time: f64,
        memory: Value,
    },
    #[serde(other, skip_serializing)]
    Unknown,
}

/// The first line of a segment.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Header {
    pub v: u64,
    pub time: f64,
    pub recording: String,
    /// Counts from 1 within the recording.
    pub segment: u64,
    pub host: String,
    /// The release that wrote it.
    pub mfud: String,
    /// The earlier recording whose baselines this daemon took over.
    pub follows: Option<String>,
    /// Input that came just before this segment was not written.
    pub gap: bool,
}

/// The parts of a hello that can be megabytes. A segment holds them once, for all the hellos that share them.
#[skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub id: u64,
    pub model: Option<Text>,
    pub lora: Option<Text>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub parts: BTreeMap<String, Workload>,
    pub calls: Option<BTreeMap<String, CallKind>>,
}

/// All that a reader needs of the segments before this one.
#[derive(Debug, Serialize, Deserialize)]
pub struct State {
    pub time: f64,
    pub settings: Settings,
    pub devices: Vec<Device>,
    pub ranks: Vec<ConnectedRank>,
    /// What the detectors had learnt.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub memories: Vec<Value>,
}

/// A connection that speaks for a rank.
#[skip_serializing_none]
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ConnectedRank {
    pub connection: ConnectionId,
    /// The `id` of the record that holds the rest of the hello.
    pub config: Option<u64>,
    pub hello: Hello,
    /// In a `state`: the latest of each total.
    pub report: Option<Report>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Settings {
    model: Option<Value>,
    peak_tflops: Option<f64>,
    #[serde(deserialize_with = "peaks_of_any_release")]
    peaks: Vec<CustomDevice>,
    expect_mfu: Option<f64>,
    accept_after_seconds: Option<f64>,
    stall_after_seconds: f64,
    linger_seconds: f64,
}

/// A device, with its readings over the `seconds` before the record's time if it has any.
#[skip_serializing_none]
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Device {
    index: u32,
    uuid: Option<String>,
    name: String,
    seconds: Option<f64>,
    ofu: Option<f64>,
    power_watts: Option<f64>,
    memory_used_bytes: Option<f64>,
    clock_hertz: Option<f64>,
    slowdown: Option<f64>,
    idle: Option<f64>,
    processes: Option<u32>,
}

impl Record {
    pub fn write_line(&self, to: &mut Vec<u8>) {
        // Memory takes every write, and every key of a map is a string.
        _ = serde_json::to_writer(&mut *to, self);
        to.push(b'\n');
    }

    pub fn parse(line: &str) -> serde_json::Result<Record> {
        #[derive(Deserialize)]
        struct Tag {
            r#type: String,
        }
        #[derive(Deserialize)]
        struct Timed {
            time: f64,
        }
        // Serde reads a tagged enum through a buffer, from which a config cannot be taken as text.
        match serde_json::from_str::<Tag>(line)?.r#type.as_str() {
            "config" => serde_json::from_str(line).map(Record::Config),
            "state" => serde_json::from_str(line).map(Record::State),
            "hello" => {
                Ok(Record::Hello { time: serde_json::from_str::<Timed>(line)?.time, rank: serde_json::from_str(line)? })
            }
            _ => serde_json::from_str(line),
        }
    }
}

/// A config file must not have unknown keys, but the journal of a later release may.
fn peaks_of_any_release<'de, D: serde::Deserializer<'de>>(reader: D) -> Result<Vec<CustomDevice>, D::Error> {
    let entries = Vec::<serde_json::Map<String, Value>>::deserialize(reader)?.into_iter().map(|mut entry| {
        entry.retain(|key, _| ["name", "aliases", "peak_tflops", "ofu_clock_mhz"].contains(&key.as_str()));
        serde_json::from_value(entry.into()).map_err(serde::de::Error::custom)
    });
    entries.collect()
}

impl From<&ledger::Settings> for Settings {
    fn from(settings: &ledger::Settings) -> Self {
        let ledger::Settings { model, peak_tflops, peaks, expect_mfu, accept_after, stall_after, linger } =
            settings.clone();
        let model = model.map(without_secrets);
        Settings {
            model,
            peak_tflops,
            peaks,
            expect_mfu,
            accept_after_seconds: accept_after,
            stall_after_seconds: stall_after,
            linger_seconds: linger,
        }
    }
}

impl From<Settings> for ledger::Settings {
    fn from(settings: Settings) -> Self {
        let Settings {
            model,
            peak_tflops,
            peaks,
            expect_mfu,
            accept_after_seconds,
            stall_after_seconds,
            linger_seconds,
        } = settings;
        Self {
            model,
            peak_tflops,
            peaks,
            expect_mfu,
            accept_after: accept_after_seconds,
            stall_after: stall_after_seconds,
            linger: linger_seconds,
        }
    }
}

impl Device {
    /// The device of a sample, without its readings.
    pub fn named_by(sample: &DeviceSample) -> Device {
        Device { index: sample.index, uuid: sample.uuid.clone(), name: sample.name.clone(), ..Device::default() }
    }

    pub fn is(&self, other: &Device) -> bool {
        self.uuid == other.uuid && (self.uuid.is_some() || self.index == other.index)
    }
}

impl From<&DeviceSample> for Device {
    fn from(sample: &DeviceSample) -> Self {
        let DeviceSample {
            interval, ofu, power_watts, memory_used_bytes, clock_hertz, slowdown, idle, processes, ..
        } = *sample;
        let seconds = Some(interval);
        Device {
            seconds,
            ofu,
            power_watts,
            memory_used_bytes,
            clock_hertz,
            slowdown,
            idle,
            processes,
            ..Device::named_by(sample)
        }
    }
}

impl From<Device> for DeviceSample {
    fn from(device: Device) -> Self {
        let Device {
            index,
            uuid,
            name,
            seconds,
            ofu,
            power_watts,
            memory_used_bytes,
            clock_hertz,
            slowdown,
            idle,
            processes,
        } = device;
        // No device reads a figure beyond these, and sums of those within stay finite.
        let [seconds, ofu, power_watts, memory_used_bytes, clock_hertz, slowdown] =
            [seconds, ofu, power_watts, memory_used_bytes, clock_hertz, slowdown]
                .map(|reading| reading.filter(|reading| (0.0..1e20).contains(reading)));
        let (interval, idle) = (seconds.unwrap_or(0.0), idle.filter(|idle| (0.0..=1.0).contains(idle)));
        DeviceSample {
            index,
            uuid,
            name,
            interval,
            ofu,
            power_watts,
            memory_used_bytes,
            clock_hertz,
            slowdown,
            idle,
            processes,
        }
    }
}
