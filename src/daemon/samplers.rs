//! Runs the hardware's samplers, and feeds their readings to the ledger.

use crate::hardware::{Options, Reading, Samplers};
use crate::hub::{Hub, Service};
use crate::ledger::{DeviceSample, Input};
use crate::peak::{CustomDevice, PeakTable};

pub fn start(options: &Options, peaks: &[CustomDevice], hub: &Hub) -> anyhow::Result<Option<Service>> {
    if options.simulated {
        return Ok(None);
    }
    let peaks = PeakTable::with_custom(peaks)?;
    let receiver = hub.clone();
    let feed_ledger = move |readings: &[Reading]| {
        let samples: Vec<_> = readings.iter().filter(|reading| reading.up).map(DeviceSample::from).collect();
        if !samples.is_empty() {
            _ = receiver.submit(&Input::Devices(samples));
        }
    };
    let samplers = Samplers::start(options, &peaks, hub.board(), feed_ledger)?;
    Ok(Some(Service::new(move |_| drop(samplers))))
}

impl From<&Reading> for DeviceSample {
    fn from(reading: &Reading) -> Self {
        Self {
            index: reading.index,
            uuid: reading.uuid.clone(),
            name: reading.name.clone(),
            interval: reading.means.seconds,
            ofu: reading.ofu,
            power_watts: reading.means.power_watts,
            memory_used_bytes: reading.memory_used_bytes,
            clock_hertz: reading.means.clock_hertz,
            slowdown: reading.means.slowdown,
            idle: reading.idle,
            processes: reading.processes,
        }
    }
}
