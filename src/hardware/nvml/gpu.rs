//! One GPU, and what is remembered of it from round to round.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use nvml_wrapper::bitmasks::device::ThrottleReasons;
use nvml_wrapper::bitmasks::event::EventTypes;
use nvml_wrapper::enum_wrappers::device::{Clock, EccCounter, MemoryError, TemperatureSensor};
use nvml_wrapper::enums::event::XidError;
use nvml_wrapper::error::NvmlError;
use nvml_wrapper::{Device, EventSet, Nvml};
use nvml_wrapper_sys::bindings::NVML_DEVICE_MIG_ENABLE;

use super::activity::Activity;
use super::fields;
use super::traffic::LinkCounters;
use crate::hardware::Reading;
use crate::hardware::reading::Means;
use crate::hardware::sampler::Sampler;

const MAX_XIDS_PER_ROUND: usize = 256;
/// NVML's code for an Xid that it cannot name.
const UNKNOWN_XID: u64 = 999;

const THROTTLE_REASONS: [(&str, ThrottleReasons); 9] = [
    ("idle", ThrottleReasons::GPU_IDLE),
    ("application_clocks", ThrottleReasons::APPLICATIONS_CLOCKS_SETTING),
    ("power_cap", ThrottleReasons::SW_POWER_CAP),
    ("hw_slowdown", ThrottleReasons::HW_SLOWDOWN),
    ("sync_boost", ThrottleReasons::SYNC_BOOST),
    ("sw_thermal", ThrottleReasons::SW_THERMAL_SLOWDOWN),
    ("hw_thermal", ThrottleReasons::HW_THERMAL_SLOWDOWN),
    ("power_brake", ThrottleReasons::HW_POWER_BRAKE_SLOWDOWN),
    ("display_clocks", ThrottleReasons::DISPLAY_CLOCK_SETTING),
];
/// The reasons that are faults. A well-fed GPU sits at its power cap all day.
const SLOWDOWNS: [&str; 5] = ["hw_slowdown", "sw_thermal", "hw_thermal", "power_brake", "thermal"];

pub struct Gpu<'a> {
    device: Device<'a>,
    identity: Reading,
    ofu_clock_hertz: Option<f64>,
    /// A set for each GPU, because a failed registration frees the whole set.
    events: Option<EventSet<'a>>,
    activity: Activity<'a>,
    links: LinkCounters,
    /// Looks at the SM clock and at utilization since the previous reading.
    clocks: Vec<f64>,
    utilizations: Vec<f64>,
    previous: Option<(Instant, Reading)>,
    max_gap: Duration,
}

impl<'a> Gpu<'a> {
    pub fn open(nvml: &'a Nvml, index: u32, sampler: &Sampler) -> Result<Self, NvmlError> {
        let device = nvml.device_by_index(index)?;
        let identity = Reading {
            index,
            uuid: if_supported(device.uuid())?,
            name: if_supported(device.name())?.unwrap_or_else(|| "unknown NVIDIA GPU".into()),
            vendor: "nvidia",
            driver: nvml.sys_driver_version().ok(),
            ..Reading::default()
        };
        Ok(Self {
            ofu_clock_hertz: sampler.peaks.find(&identity.name).and_then(|known| known.ofu_clock_mhz).map(hertz),
            events: listen_for_xids(nvml, &device),
            activity: Activity::default(),
            links: LinkCounters::default(),
            clocks: Vec::new(),
            utilizations: Vec::new(),
            previous: None,
            max_gap: sampler.max_age(),
            device,
            identity,
        })
    }

    /// A reading that names the GPU and says nothing else.
    pub fn identity(&self) -> Reading {
        self.identity.clone()
    }

    /// How often each Xid error came since the last call, if the driver sends any.
    pub fn take_xids(&self) -> Option<BTreeMap<u64, u64>> {
        let events = self.events.as_ref()?;
        let waiting = std::iter::from_fn(|| events.wait(0).ok()).take(MAX_XIDS_PER_ROUND);
        let mut counts = BTreeMap::new();
        for xid in waiting.filter_map(|event| event.event_data) {
            *counts.entry(if let XidError::Value(code) = xid { code } else { UNKNOWN_XID }).or_default() += 1;
        }
        Some(counts)
    }

    /// Notes the figures that change too fast for one look per reading.
    pub fn look(&mut self) {
        self.utilizations.extend(utilization(&self.device));
        if self.previous.as_ref().is_some_and(|(_, reading)| reading.utilization != Some(0.0)) {
            self.clocks.extend(self.device.clock_info(Clock::SM).map(hertz));
        }
    }

    pub fn begin_pcie_glance(&mut self) {
        if self.previous.as_ref().is_some_and(|(_, reading)| reading.tensor_active.is_none()) {
            self.links.begin_pcie_glance(&self.device);
        }
    }

    pub fn end_pcie_glance(&mut self) {
        self.links.end_pcie_glance(&self.device);
    }

    /// Fails only if the GPU as a whole is gone. A call that fails alone leaves out its own figure.
    pub fn read(&mut self) -> Result<Reading, NvmlError> {
        let previous = self.previous.take().filter(|(at, _)| at.elapsed() <= self.max_gap);
        if previous.is_none() {
            (self.activity, self.links, self.clocks, self.utilizations) = Default::default();
        }
        let now = Instant::now();
        let mut reading = self.read_gauges()?;
        fields::read(&self.device, &mut reading);
        if self.device.mig_mode().is_ok_and(|mode| mode.current == NVML_DEVICE_MIG_ENABLE) {
            // Under this name no rank takes the whole GPU's peak for that of its slice.
            reading.name += " MIG";
            reading.partitioned = true;
        } else {
            self.activity.read(&self.device, &mut reading);
        }
        self.links.fill_in(&self.device, &mut reading);

        self.clocks.extend(reading.clock_hertz);
        self.utilizations.extend(reading.utilization);
        let (mean_clock, mean_utilization) = (take_mean(&mut self.clocks), take_mean(&mut self.utilizations));
        if let (Some(active), Some(clock), Some(reference)) = (reading.tensor_active, mean_clock, self.ofu_clock_hertz)
        {
            reading.ofu = Some(active * clock / reference);
        }
        if let Some((then, before)) = previous {
            reading.idle = mean_utilization.map(|busy| 1.0 - busy);
            reading.means = means(&before, &reading, (now - then).as_secs_f64(), mean_clock);
        }
        self.previous = Some((now, reading.clone()));
        Ok(reading)
    }

    fn read_gauges(&self) -> Result<Reading, NvmlError> {
        let (device, mut calls) = (&self.device, Calls::default());
        let memory = calls.check(device.memory_info());
        let reasons = calls.check(device.current_throttle_reasons());
        let flag = |(name, bit)| Some((name, f64::from(reasons?.contains(bit))));
        let ecc_errors = [("corrected", MemoryError::Corrected), ("uncorrected", MemoryError::Uncorrected)]
            .into_iter()
            .filter_map(|(name, kind)| {
                Some((name, calls.check(device.total_ecc_errors(kind, EccCounter::Volatile))? as f64))
            })
            .collect();
        let utilization = calls.check(utilization(device));
        // A busy GPU without a process is used from a pid namespace that this one cannot see.
        let is_credible = |count: &u32| *count > 0 || utilization == Some(0.0);
        let reading = Reading {
            up: true,
            utilization,
            processes: calls.check(device.running_compute_processes_count()).filter(is_credible),
            memory_used_bytes: memory.as_ref().map(|memory| memory.used as f64),
            memory_free_bytes: memory.as_ref().map(|memory| memory.free as f64),
            memory_total_bytes: memory.as_ref().map(|memory| memory.total as f64),
            power_watts: calls.check(device.power_usage()).map(|milli| f64::from(milli) / 1e3),
            power_limit_watts: calls.check(device.enforced_power_limit()).map(|milli| f64::from(milli) / 1e3),
            energy_joules: calls.check(device.total_energy_consumption()).map(|milli| milli as f64 / 1e3),
            temperature_celsius: calls.check(device.temperature(TemperatureSensor::Gpu)).map(f64::from),
            clock_hertz: calls.check(device.clock_info(Clock::SM)).map(hertz),
            max_clock_hertz: calls.check(device.max_clock_info(Clock::SM)).map(hertz),
            memory_clock_hertz: calls.check(device.clock_info(Clock::Memory)).map(hertz),
            throttled: THROTTLE_REASONS.into_iter().filter_map(flag).collect(),
            ecc_errors,
            ..self.identity()
        };
        calls.verdict().map(|()| reading)
    }
}

fn utilization(device: &Device) -> Result<f64, NvmlError> {
    Ok(f64::from(device.utilization_rates()?.gpu) / 100.0)
}

fn take_mean(looks: &mut Vec<f64>) -> Option<f64> {
    let looks = std::mem::take(looks);
    (!looks.is_empty()).then(|| looks.iter().sum::<f64>() / looks.len() as f64)
}

fn hertz(megahertz: impl Into<f64>) -> f64 {
    megahertz.into() * 1e6
}

fn is_unsupported(error: &NvmlError) -> bool {
    matches!(error, NvmlError::NotSupported | NvmlError::FunctionNotFound | NvmlError::FailedToLoadSymbol(_))
}

fn if_supported<T>(outcome: Result<T, NvmlError>) -> Result<Option<T>, NvmlError> {
    outcome.map(Some).or_else(|error| if is_unsupported(&error) { Ok(None) } else { Err(error) })
}

fn listen_for_xids<'a>(nvml: &'a Nvml, device: &Device<'a>) -> Option<EventSet<'a>> {
    let xids = EventTypes::CRITICAL_XID_ERROR;
    // Without the call that waits, the count would stay at 0 whatever happened.
    if nvml.lib().nvmlEventSetWait_v2.is_err() || device.supported_event_types().is_ok_and(|all| !all.contains(xids)) {
        return None;
    }
    device.register_events(xids, nvml.create_event_set().ok()?).ok()
}

/// Tells a GPU that lacks some figures from one that is gone.
#[derive(Default)]
struct Calls {
    answered: bool,
    failure: Option<NvmlError>,
    fatal: Option<NvmlError>,
}

impl Calls {
    fn check<T>(&mut self, outcome: Result<T, NvmlError>) -> Option<T> {
        use NvmlError::{DriverNotLoaded, GpuLost, LibRmVersionMismatch, Uninitialized};
        match outcome {
            Ok(value) => {
                self.answered = true;
                return Some(value);
            }
            Err(error @ (GpuLost | DriverNotLoaded | Uninitialized | LibRmVersionMismatch)) => self.fatal = Some(error),
            Err(error) if is_unsupported(&error) => {}
            Err(error) => self.failure = Some(error),
        }
        None
    }

    fn verdict(self) -> Result<(), NvmlError> {
        self.fatal.or(self.failure.filter(|_| !self.answered)).map_or(Ok(()), Err)
    }
}

fn means(before: &Reading, now: &Reading, seconds: f64, clock_hertz: Option<f64>) -> Means {
    // The driver's counters start again when it is reloaded.
    let rate = |before: Option<f64>, now: Option<f64>| Some((now? - before?) / seconds).filter(|rate| *rate >= 0.0);
    let throttled = |reading: &Reading, reason: &str| reading.throttled_seconds.get(reason).copied();
    // Reasons overlap, so their times do not add up.
    let counted = SLOWDOWNS.iter().filter_map(|reason| rate(throttled(before, reason), throttled(now, reason)));
    let counted = counted.reduce(f64::max).map(|share| share.min(1.0));
    // Older drivers, and some reasons on all, have a flag and no counter.
    let flagged = SLOWDOWNS.iter().filter_map(|reason| now.throttled.get(reason).copied()).reduce(f64::max);
    Means {
        seconds,
        power_watts: rate(before.energy_joules, now.energy_joules).or(now.power_watts),
        clock_hertz,
        slowdown: counted.filter(|share| *share > 0.0).or(flagged).or(counted),
    }
}
