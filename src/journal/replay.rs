//! Reads segments back into ledgers: one for each recording, as there was one for each daemon.

use std::collections::HashMap;
use std::fs::File;
use std::io::{BufRead, BufReader, ErrorKind, Read};
use std::ops::RangeInclusive;

use anyhow::Context;
use serde_json::Value;

use super::folder::{Segment, parse_header};
use super::player::{Origin, Player, ReplayObserver};
use super::record::{Config, ConnectedRank, Device, Header, Record, State};
use crate::ledger::{ConnectionId, Input, Memory, Settings};
use crate::protocol::{Message, Report, limits};
use crate::text::{Printable, grouped, shortened};

/// More than a daemon ever writes on one line.
const LINE_BYTES: u64 = 64 << 20;
/// Far more than a header has. A damaged line of megabytes is not parsed again to see whether it is one.
const HEADER_BYTES: usize = 64 << 10;
/// From 1970 to beyond the year 30,000.
const TIMES: RangeInclusive<f64> = 0.0..=1e12;
const WARNINGS_KEPT: usize = 20;
/// Stands in for a config that is not there, so that the rank gets no MFU rather than that of the daemon's model.
const MISSING_MODEL: &str = "(missing from the journal)";

/// What takes the place of the settings that the daemon had.
#[derive(Clone, Debug, Default)]
pub struct Overrides {
    pub model: Option<Value>,
    pub peak_tflops: Option<f64>,
    pub expect_mfu: Option<f64>,
}

impl Overrides {
    pub fn apply(&self, settings: Settings) -> Settings {
        Settings {
            model: self.model.clone().or(settings.model),
            peak_tflops: self.peak_tflops.or(settings.peak_tflops),
            expect_mfu: self.expect_mfu.or(settings.expect_mfu),
            ..settings
        }
    }
}

pub struct Replay<'a, A> {
    overrides: Overrides,
    observer: &'a mut A,
    /// That of the segment being read.
    header: Option<Header>,
    configs: HashMap<u64, Config>,
    /// Something is missing between the last record that was played and the next state.
    after_gap: bool,
    playing: Option<(Player, Origin)>,
    /// What each recording leaves to the one that follows it: its lineage and its runs' memories.
    handovers: HashMap<String, (String, Vec<Memory>)>,
    /// The ledger began later than its daemon, and no state has told it yet what that had learnt.
    lacks_memories: bool,
    warnings: Vec<String>,
}

impl<'a, A: ReplayObserver> Replay<'a, A> {
    pub fn new(overrides: Overrides, observer: &'a mut A) -> Self {
        let (configs, handovers, warnings) = Default::default();
        Replay {
            overrides,
            observer,
            header: None,
            configs,
            after_gap: false,
            lacks_memories: false,
            playing: None,
            handovers,
            warnings,
        }
    }

    pub fn read_segments(&mut self, mut segments: Vec<Segment>) -> anyhow::Result<()> {
        Segment::sort(&mut segments);
        for Segment { path, .. } in segments {
            let name = path.display().to_string();
            match File::open(&path) {
                // A running daemon has deleted it since it was listed.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                file => self.read(BufReader::with_capacity(1 << 16, file.context(name.clone())?), &name)?,
            }
        }
        Ok(())
    }

    /// Reads one segment, or several that were joined in their order.
    pub fn read(&mut self, mut stream: impl BufRead, name: &str) -> anyhow::Result<()> {
        let (mut line, mut number) = (Vec::new(), 0_u64);
        let (mut skipped, mut first_problem) = (0_u64, None);
        while (&mut stream).take(LINE_BYTES).read_until(b'\n', &mut line).with_context(|| name.to_owned())? > 0 {
            number += 1;
            if let Err(problem) = self.take_line(&line).with_context(|| name.to_owned())? {
                self.after_gap = true;
                if line.ends_with(b"\n") || line.len() as u64 == LINE_BYTES {
                    skipped += 1;
                    first_problem.get_or_insert_with(|| format!("line {number}: {}", shortened(&problem, 200)));
                } else {
                    self.warn(format!("{name}: its last line is torn, and was skipped"));
                }
            }
            line.clear();
        }
        if let Some(problem) = first_problem {
            self.warn(format!("{name}: damaged lines were skipped: {}, the first being {problem}", grouped(skipped)));
        }
        Ok(())
    }

    /// Returns the warnings.
    pub fn finish(mut self) -> Vec<String> {
        self.end_ledger();
        self.warnings
    }

    pub(super) fn into_memories(mut self, recording: &str) -> Vec<Memory> {
        self.end_ledger();
        self.handovers.remove(recording).unwrap_or_default().1
    }

    /// The outer error ends the replay; the inner one is why this line was skipped.
    fn take_line(&mut self, line: &[u8]) -> anyhow::Result<Result<(), String>> {
        let text = str::from_utf8(line).map_err(|error| error.to_string());
        Ok(match text.and_then(|text| Record::parse(text).map_err(|error| error.to_string())) {
            Err(problem) if line.len() > HEADER_BYTES && !line.trim_ascii().is_empty() => Err(problem),
            // A header is read apart, so that one of another version is refused by name whatever its fields are.
            record @ (Ok(Record::Header(_)) | Err(_)) => match parse_header(line)? {
                Some(header) => {
                    self.begin_segment(header);
                    Ok(())
                }
                None if line.trim_ascii().is_empty() => Ok(()),
                None => record.map(drop),
            },
            Ok(record) => self.take_record(record),
        })
    }

    fn take_record(&mut self, record: Record) -> Result<(), String> {
        match record {
            Record::Step { time, connection, report } => self.report(time, connection, *report),
            Record::Hello { time, rank } => self.hello(time, &rank),
            Record::Bye { time, connection } => self.play(time, &Input::Message { connection, message: Message::Bye }),
            Record::Disconnect { time, connection } => self.play(time, &Input::Disconnect { connection }),
            Record::Devices { time, devices } => self.devices(time, devices),
            Record::Settings { time, settings } => self.settings(time, settings.into()),
            Record::Stack { time, connection, stack } => self.play(time, &Input::Stack { connection, stack }),
            Record::Tracing { time, run, news } => self.play(time, &Input::Tracing { run: run.into(), news }),
            Record::Exit { time, code } => self.play(time, &Input::Exit { code }),
            // With other settings, or in a later release, there may be no regression to accept.
            Record::Accept { time, run } => self.play(time, &Input::Accept { run: run.into() }).or(Ok(())),
            Record::Memory { time, memory } => {
                self.usable(memory).map_or(Ok(()), |memory| self.play(time, &Input::Memory(Box::new(memory))))
            }
            Record::State(state) => self.state(state),
            Record::Config(config) => {
                self.configs.insert(config.id, config);
                Ok(())
            }
            Record::Unknown => {
                self.warn("records of an unknown `type` were skipped; a later mfud may know them".into());
                Ok(())
            }
            Record::Header(_) => Ok(()),
        }
    }

    fn begin_segment(&mut self, header: Header) {
        match self.header.as_ref().filter(|last| last.recording == header.recording) {
            Some(last) => self.after_gap |= header.gap || header.segment.checked_sub(1) != Some(last.segment),
            None => self.end_ledger(),
        }
        self.configs.clear();
        self.header = Some(header);
    }

    fn state(&mut self, mut state: State) -> Result<(), String> {
        let memories = std::mem::take(&mut state.memories);
        let outcome = self.catch_up(state);
        if !memories.is_empty() && std::mem::take(&mut self.lacks_memories) {
            let memories: Vec<_> = memories.into_iter().filter_map(|memory| self.usable(memory)).collect();
            if let Some((player, _)) = &mut self.playing {
                memories.into_iter().for_each(|memory| player.recall(memory));
            }
        }
        outcome
    }

    /// A baseline that was learnt with another model or peak says nothing of these figures.
    fn usable(&self, memory: Value) -> Option<Memory> {
        serde_json::from_value(memory)
            .ok()
            .filter(|_| self.overrides.model.is_none() && self.overrides.peak_tflops.is_none())
    }

    /// A state repeats what the segments before it said, so it is played only as far as those were not.
    fn catch_up(&mut self, state: State) -> Result<(), String> {
        let connections = state.ranks.iter().map(|rank| rank.connection);
        // While the same ranks stay connected, their totals bridge any gap. Otherwise nobody knows what it held.
        let goes_on = self.playing.as_ref().is_some_and(|(player, _)| player.has_exactly(connections));
        let after_gap = std::mem::take(&mut self.after_gap);
        if !goes_on {
            self.begin_ledger();
        } else if !after_gap {
            return Ok(());
        } else if let Some(header) = &self.header {
            let (recording, segment) = (&header.recording, header.segment);
            self.warn(format!("{recording}: input is missing before segment {segment}; the totals there bridge it"));
        }
        let State { time, settings, devices, ranks, .. } = state;
        self.playing.iter_mut().for_each(|(player, _)| player.skip_to(time));
        let mut outcome = self.settings(time, settings.into()).and(self.devices(time, devices));
        if !goes_on {
            outcome = ranks.iter().map(|rank| self.hello(time, rank)).fold(outcome, Result::and);
        }
        let totals = ranks.into_iter().filter_map(|rank| Some((rank.connection, rank.report?)));
        totals.map(|(connection, report)| self.report(time, connection, report)).fold(outcome, Result::and)
    }

    fn begin_ledger(&mut self) {
        self.end_ledger();
        let Some(Header { recording, follows, host, segment, .. }) = &self.header else { return };
        let handover = self.handovers.remove(recording).or_else(|| self.handovers.remove(follows.as_ref()?));
        self.lacks_memories |= *segment > 1 || follows.is_some() && handover.is_none();
        let (lineage, memories) = handover.unwrap_or_else(|| (recording.clone(), Vec::new()));
        self.playing = Some((Player::knowing(memories), Origin { host: host.clone(), lineage }));
    }

    fn end_ledger(&mut self) {
        if let Some(((player, origin), header)) = self.playing.take().zip(self.header.as_ref()) {
            let memories = player.finish(Some(&origin), self.observer);
            self.handovers.insert(header.recording.clone(), (origin.lineage, memories));
        }
    }

    fn settings(&mut self, time: f64, settings: Settings) -> Result<(), String> {
        check("peak_tflops", settings.peak_tflops, limits::PEAK_TFLOPS)?;
        check("expect_mfu", settings.expect_mfu, 0.0..=1.0)?;
        self.play(time, &Input::Settings(Box::new(self.overrides.apply(settings))))
    }

    fn devices(&mut self, time: f64, devices: Vec<Device>) -> Result<(), String> {
        self.play(time, &Input::Devices(devices.into_iter().map(Into::into).collect()))
    }

    fn hello(&mut self, time: f64, rank: &ConnectedRank) -> Result<(), String> {
        let mut hello = Box::new(rank.hello.clone());
        match rank.config.map(|id| self.configs.get(&id).cloned()) {
            Some(Some(Config { model, lora, parts, calls, .. })) => {
                (hello.model, hello.lora, hello.parts, hello.calls) = (model, lora, parts, calls)
            }
            Some(None) => (hello.model, hello.flops_per_token) = (Some(MISSING_MODEL.into()), None),
            None => {}
        }
        hello.check().map_err(|rejection| rejection.message)?;
        self.play(time, &Input::Message { connection: rank.connection, message: Message::Hello(hello) })
    }

    fn report(&mut self, time: f64, connection: ConnectionId, report: Report) -> Result<(), String> {
        report.check().map_err(|rejection| rejection.message)?;
        self.play(time, &Input::Message { connection, message: Message::Step(report) })
    }

    fn play(&mut self, time: f64, input: &Input) -> Result<(), String> {
        check("time", Some(time), TIMES)?;
        let (player, _) = self.playing.as_mut().ok_or("the segment's `state` is missing")?;
        player.play(time, input, self.observer).map_err(|rejection| rejection.message)
    }

    fn warn(&mut self, warning: String) {
        let warning = Printable(&warning).to_string();
        match self.warnings.len() {
            _ if self.warnings.contains(&warning) => {}
            ..WARNINGS_KEPT => self.warnings.push(warning),
            WARNINGS_KEPT => self.warnings.push("further warnings are left out".into()),
            _ => {}
        }
    }
}

/// A daemon writes only numbers that it has checked, so any other is damage.
fn check(field: &str, value: Option<f64>, range: RangeInclusive<f64>) -> Result<(), String> {
    let stray = value.filter(|value| !range.contains(value));
    stray.map_or(Ok(()), |value| Err(format!("`{field}` cannot be {value:?}")))
}
