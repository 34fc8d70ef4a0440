//! What this process runs in, and the fixes that apply there.

use std::fmt;
use std::path::Path;

use serde::Serialize;

use crate::hardware::{Problem, Source};

const AMDGPU_FAULT: &str = "Look for amdgpu's messages in the node's `dmesg`; the GPU or the node needs a reset.";

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Environment {
    Kubernetes,
    Apptainer,
    Enroot,
    Docker,
    Podman,
    Slurm,
    Host,
}

impl Environment {
    pub fn detect() -> Self {
        let set = |variable| std::env::var_os(variable).is_some_and(|value| !value.is_empty());
        let signs = [
            (set("APPTAINER_CONTAINER") || set("SINGULARITY_CONTAINER"), Self::Apptainer),
            (set("ENROOT_PID"), Self::Enroot),
            (set("KUBERNETES_SERVICE_HOST"), Self::Kubernetes),
            (Path::new("/run/.containerenv").exists(), Self::Podman),
            (Path::new("/.dockerenv").exists(), Self::Docker),
            (set("SLURM_JOB_ID"), Self::Slurm),
        ];
        signs.into_iter().find(|(seen, _)| *seen).map_or(Self::Host, |(_, environment)| environment)
    }

    /// The likely cause of a source's problem, and its fix.
    pub fn advice(self, source: Source, problem: &Problem) -> String {
        match problem {
            Problem::GpuLost(..) if source == Source::Amdgpu => AMDGPU_FAULT.into(),
            Problem::NoDriver => format!("If this node has NVIDIA GPUs: {}", self.to_see_gpus()),
            Problem::NoLibrary => format!(
                "Add the driver's library folder to LD_LIBRARY_PATH, if it is mounted (often /usr/local/nvidia/lib64). \
                 Otherwise: {}",
                self.to_see_gpus()
            ),
            Problem::DriverNotLoaded => format!(
                "The node's driver may still be starting, and mfud keeps trying; or the library is CUDA's stub, from a \
                 `stubs` folder on LD_LIBRARY_PATH; or /dev/nvidia* is not passed in. For that: {}",
                self.to_see_gpus()
            ),
            Problem::NoGpu | Problem::NoPermission => {
                format!("This process was given no GPU, or may not open /dev/nvidia*: {}", self.to_see_gpus())
            }
            Problem::VersionMismatch => "The driver was upgraded without a reboot, or the image brings a \
                 libnvidia-ml.so.1 of its own. Reboot the node, or take the library out of the image."
                .into(),
            Problem::GpuLost(..) | Problem::Nvml(_) => {
                "Look for an Xid in the node's `dmesg`: a GPU that fell off the \
                 bus needs a reset. If nvidia-smi works on the host, a container update or `systemctl daemon-reload` \
                 has revoked this container's access: recreate the container."
                    .into()
            }
            Problem::MonitorNotStarted(_) => "Install aws-neuronx-tools, which puts neuron-monitor in \
                 /opt/aws/neuron/bin, or name the program with --neuron-monitor."
                .into(),
            Problem::Folder(_) => "Create or mount the folder, or correct --watch-disk.".into(),
            Problem::Monitor(_) | Problem::Starting | Problem::Silent(_) => match source {
                Source::Nvml => "The driver hangs, and nvidia-smi probably does too. Look for an Xid in the node's \
                     `dmesg`; the GPU or the node needs a reset."
                    .into(),
                Source::Amdgpu => AMDGPU_FAULT.into(),
                Source::Neuron => format!("neuron-monitor must be able to open /dev/neuron*: {}", self.to_see_neuron()),
                Source::Disk => "A network file system hangs: check its mount.".into(),
                Source::Simulated => "Restart `mfud demo`.".into(),
            },
        }
    }

    fn to_see_gpus(self) -> &'static str {
        match self {
            Self::Kubernetes => {
                "give mfud's container NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=utility, and no GPU \
                 request. Under the GPU Operator with CDI the pod also needs `runtimeClassName: nvidia`. Its NRI plugin \
                 instead wants the pod annotation `nvidia.cdi.k8s.io/container.mfud: management.nvidia.com/gpu=all`, \
                 and the namespace in NRI_MANAGEMENT_CDI_DEVICE_NAMESPACES. GKE's plugin and Bottlerocket ignore the \
                 variables: there, use `mfud run` in the trainer's container."
            }
            Self::Docker => {
                "start the container with `--gpus all`, and keep `utility` in NVIDIA_DRIVER_CAPABILITIES if that is set."
            }
            Self::Podman => "start the container with `--device nvidia.com/gpu=all`.",
            Self::Apptainer => "start the container with `--nv`.",
            Self::Enroot => {
                "set NVIDIA_VISIBLE_DEVICES=all and NVIDIA_DRIVER_CAPABILITIES=compute,utility for the container."
            }
            Self::Slurm => "run mfud in the job step that has the GPUs, as in `srun --gres=gpu:8 mfud run -- …`.",
            Self::Host => "install the NVIDIA driver, and check that nvidia-smi works for this user.",
        }
    }

    pub fn to_see_neuron(self) -> &'static str {
        match self {
            Self::Kubernetes => {
                "make mfud's container privileged, as AWS does for its own monitor, or use `mfud run` in the \
                 trainer's container."
            }
            Self::Docker | Self::Podman => "start the container with `--device /dev/neuron0`, and so on for each chip.",
            Self::Apptainer | Self::Enroot => "mount /dev/neuron* into the container.",
            Self::Slurm | Self::Host => "install aws-neuronx-dkms, and check that neuron-ls works for this user.",
        }
    }

    pub fn to_share_socket(self) -> &'static str {
        match self {
            Self::Kubernetes => "Mount one emptyDir at /run/mfud in both mfud's container and the trainer's.",
            Self::Slurm | Self::Host => "Ranks use the same path, or the one in MFUD_SOCKET.",
            _ => "A trainer in another container needs the socket's folder mounted, best at /run/mfud.",
        }
    }
}

impl fmt::Display for Environment {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Kubernetes => "a Kubernetes pod",
            Self::Apptainer => "an Apptainer container",
            Self::Enroot => "an Enroot container",
            Self::Docker => "a Docker container",
            Self::Podman => "a Podman container",
            Self::Slurm => "a Slurm job",
            Self::Host => "no container",
        })
    }
}
