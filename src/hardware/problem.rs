//! Why a source gives no readings.

use std::time::Duration;

use serde::{Serialize, Serializer};

/// The texts in it are already safe to print.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Problem {
    #[error("no reading yet")]
    Starting,
    #[error("no answer for more than {}", humantime::format_duration(*.0))]
    Silent(Duration),

    #[error("there is no NVIDIA driver here")]
    NoDriver,
    #[error("the NVIDIA kernel driver is loaded, but the library path has no usable libnvidia-ml.so.1")]
    NoLibrary,
    #[error("libnvidia-ml.so.1 cannot reach the NVIDIA kernel driver")]
    DriverNotLoaded,
    #[error("libnvidia-ml.so.1 and the NVIDIA kernel driver differ in version")]
    VersionMismatch,
    #[error("this process may not use the GPUs")]
    NoPermission,
    #[error("the NVIDIA driver shows no GPU")]
    NoGpu,
    #[error("GPU {0} does not answer: {1}")]
    GpuLost(u32, String),
    #[error("NVML fails: {0}")]
    Nvml(String),

    #[error("cannot start {0}")]
    MonitorNotStarted(String),
    #[error("neuron-monitor {0}")]
    Monitor(String),

    #[error("cannot read the free space of {0}")]
    Folder(String),
}

impl Serialize for Problem {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}
