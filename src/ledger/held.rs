//! How long a run has held its devices, by the daemon's clock, so that it grows in a hang too.

#[derive(Clone, Copy, Debug, Default)]
pub struct Held {
    device_seconds: f64,
    devices: f64,
    since: f64,
}

impl Held {
    pub fn device_seconds(&self, now: f64) -> f64 {
        self.device_seconds + self.devices * (now - self.since)
    }

    /// The run has this many devices from now on.
    pub fn resize(&mut self, now: f64, devices: f64) {
        *self = Held { device_seconds: self.device_seconds(now), devices, since: now };
    }
}
