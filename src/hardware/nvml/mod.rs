//! NVIDIA GPUs, through the driver's own library, which is loaded at run time.

mod activity;
mod fields;
mod gpu;
mod traffic;

use std::collections::BTreeMap;
use std::path::Path;
use std::time::{Duration, Instant};

use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::board::Round;
use super::sampler::{Sampler, Stopped};
use super::{Problem, Reading};
use gpu::Gpu;

const MAX_GPUS: u32 = 256;
/// The driver has fewer codes than this.
const MAX_XID_CODES: usize = 256;
/// At its power cap an H100's clock swings by 4% either way about once a second, and one look per round would put
/// that error into OFU. Utilization, too, may cover only the last sixth of a second.
const LOOK_EVERY: Duration = Duration::from_millis(200);

/// Samples for good. A driver that is not there, or has lost all its GPUs, is loaded afresh until it works.
pub fn sample(sampler: &Sampler) -> Result<(), Stopped> {
    let mut roster = Roster::default();
    loop {
        let problem = match Nvml::init() {
            Ok(nvml) => Session::new(&nvml, sampler).run(&mut roster)?,
            Err(error) => explain(error),
        };
        // Loading a driver is dear, so it is tried less often than a working one is read.
        for _ in 0..2 {
            let now = Instant::now();
            sampler.post(roster.round(Vec::new(), Some(problem.clone())), now);
            sampler.sleep_until(now + sampler.period)?;
        }
    }
}

fn explain(error: NvmlError) -> Problem {
    let has_kernel_driver = || ["/dev/nvidiactl", "/proc/driver/nvidia"].iter().any(|path| Path::new(path).exists());
    match error {
        NvmlError::LibloadingError(_) if has_kernel_driver() => Problem::NoLibrary,
        NvmlError::LibloadingError(_) => Problem::NoDriver,
        NvmlError::DriverNotLoaded => Problem::DriverNotLoaded,
        NvmlError::LibRmVersionMismatch => Problem::VersionMismatch,
        NvmlError::NoPermission => Problem::NoPermission,
        other => Problem::Nvml(other.to_string()),
    }
}

/// The time between loading the driver and losing it.
struct Session<'a> {
    nvml: &'a Nvml,
    sampler: &'a Sampler,
    gpus: BTreeMap<u32, Gpu<'a>>,
}

impl<'a> Session<'a> {
    fn new(nvml: &'a Nvml, sampler: &'a Sampler) -> Self {
        Self { nvml, sampler, gpus: BTreeMap::new() }
    }

    /// Samples until no GPU answers, and says why.
    fn run(mut self, roster: &mut Roster) -> Result<Problem, Stopped> {
        loop {
            let began = Instant::now();
            let mut problem = self.open_new_gpus().err();
            let mut readings = Vec::new();
            for (&index, gpu) in &mut self.gpus {
                // First, since the error that tells why a GPU is lost arrives as it goes.
                roster.note(gpu.identity(), gpu.take_xids());
                match gpu.read() {
                    Ok(reading) => readings.push(reading),
                    Err(error) => problem = Some(Problem::GpuLost(index, error.to_string())),
                }
            }
            if readings.is_empty() {
                let problem = problem.unwrap_or(Problem::NoGpu);
                // Unloading a broken driver may hang, so this cannot wait for it.
                self.sampler.post(roster.round(readings, Some(problem.clone())), began);
                return Ok(problem);
            }
            self.sampler.post(roster.round(readings, problem), began);
            self.watch_until(began + self.sampler.period)?;
        }
    }

    /// Opens the GPUs that are not open yet. Those that belong to another container are no problem, unless all do.
    fn open_new_gpus(&mut self) -> Result<(), Problem> {
        let count = self.nvml.device_count().map_err(explain)?.min(MAX_GPUS);
        let (mut outcome, mut refused) = (Ok(()), false);
        for index in 0..count {
            if self.gpus.contains_key(&index) {
                continue;
            }
            match Gpu::open(self.nvml, index, self.sampler) {
                Ok(gpu) => drop(self.gpus.insert(index, gpu)),
                Err(NvmlError::NoPermission) => refused = true,
                Err(error) => outcome = Err(Problem::GpuLost(index, error.to_string())),
            }
        }
        if refused && self.gpus.is_empty() { Err(Problem::NoPermission) } else { outcome }
    }

    /// Waits for the next round, and meanwhile follows what changes too fast for one look per round.
    fn watch_until(&mut self, next_round: Instant) -> Result<(), Stopped> {
        while Instant::now() + LOOK_EVERY + traffic::PCIE_GLANCE < next_round {
            self.sampler.sleep_until(Instant::now() + LOOK_EVERY)?;
            self.gpus.values_mut().for_each(Gpu::look);
        }
        self.sampler.sleep_until(next_round - traffic::PCIE_GLANCE.min(self.sampler.period))?;
        self.gpus.values_mut().for_each(Gpu::begin_pcie_glance);
        self.sampler.sleep_until(next_round)?;
        self.gpus.values_mut().for_each(Gpu::end_pcie_glance);
        Ok(())
    }
}

/// Every GPU that was ever seen, with its Xid counts. It outlives sessions, so that a lost GPU is shown as lost.
#[derive(Default)]
struct Roster {
    gpus: Vec<Reading>,
}

impl Roster {
    fn note(&mut self, identity: Reading, xids: Option<BTreeMap<u64, u64>>) {
        let known = self.gpus.iter().position(|known| same_gpu(known, &identity));
        let mut counts = known.and_then(|at| self.gpus.swap_remove(at).xid_errors);
        if let Some(xids) = xids {
            let counts = counts.get_or_insert_default();
            for (xid, times) in xids {
                tracing::warn!("nvml: GPU {} reports Xid {xid} ({times}x)", identity.index);
                if counts.len() < MAX_XID_CODES || counts.contains_key(&xid) {
                    *counts.entry(xid).or_default() += times;
                }
            }
        }
        if self.gpus.len() < MAX_GPUS as usize {
            self.gpus.push(Reading { xid_errors: counts, ..identity });
        }
    }

    /// The readings with their Xid counts, and the bare identity of each GPU that gave none.
    fn round(&self, readings: Vec<Reading>, problem: Option<Problem>) -> Round {
        let complete = |known: &Reading| match readings.iter().find(|reading| same_gpu(known, reading)) {
            Some(reading) => Reading { xid_errors: known.xid_errors.clone(), ..reading.clone() },
            None => known.clone(),
        };
        let mut devices: Vec<_> = self.gpus.iter().map(complete).collect();
        devices.sort_by_key(|device| device.index);
        Round { devices, problem, ..Round::default() }
    }
}

/// Indices shift when a driver comes back with fewer GPUs.
fn same_gpu(a: &Reading, b: &Reading) -> bool {
    a.uuid == b.uuid && (a.uuid.is_some() || a.index == b.index)
}
