"""Doubles of NVML, neuron-monitor (tests/doubles/) and sysfs, and the levers that tests pull on them."""

import functools
import importlib.metadata
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from support.process import ROOT

DOUBLES = ROOT / "tests/doubles"
NEURON_DATA = ROOT / "tests/data/neuron"
MIB, GIB = 2**20, 2**30

# Return codes and clock event reasons of nvml.h.
NOT_SUPPORTED, NO_PERMISSION, DRIVER_NOT_LOADED, GPU_IS_LOST, VERSION_MISMATCH, UNKNOWN = 3, 4, 9, 15, 18, 999
POWER_CAP, HW_SLOWDOWN, SW_THERMAL, HW_THERMAL, POWER_BRAKE = 0x4, 0x8, 0x20, 0x40, 0x80

# Busy at the power cap. 60% tensor activity at 1,525 of 1,830 MHz is an OFU of 50%.
H100 = {
    "driver": "580.178.04",
    "name": "NVIDIA H100 80GB HBM3",
    "gpm": 1,
    "utilization": 99,
    "processes": 1,
    "tensor": 60,
    "sm": 90,
    "dram": 25,
    "clock": 1525,
    "max_clock": 1980,
    "memory_clock": 2619,
    "memory_total": 81559 * MIB,
    "memory_reserved": 480 * MIB,
    "memory_used": 60000 * MIB,
    "power_mw": 690_000,
    "power_limit_mw": 700_000,
    "energy_start_mj": 5_000_000_000,
    "celsius": 61,
    "memory_celsius": 70,
    "reasons": POWER_CAP,
    "pcie_tx": 2e9,
    "pcie_rx": 20e9,
    "nvlink_tx": 100e9,
    "nvlink_rx": 50e9,
}
A100 = {**H100, "driver": "535.183.01", "name": "NVIDIA A100-SXM4-80GB", "gpm": 0, "clock": 1410, "max_clock": 1410}


def gpu_uuid(index):
    return f"GPU-abcdef00-0000-0000-0000-{index:012}"


def _replace(path, content):
    """Writes so that a double never reads half a file."""
    draft = path.with_suffix(".draft")
    draft.write_bytes(content)
    draft.rename(path)


@functools.cache
def _nvml_object():
    """The compiled double, and the folder that keeps it until the tests end."""
    header = next(file for file in importlib.metadata.files("nvidia-nvml-dev") if file.name == "nvml.h").locate()
    folder = tempfile.TemporaryDirectory(prefix="mfud-nvml-")
    compiled = Path(folder.name, "nvml.o")
    command = ["cc", "-c", "-fPIC", "-Wall", "-Werror", "-isystem", header.parent, DOUBLES / "nvml.c", "-o", compiled]
    subprocess.run(command, check=True)
    return compiled, folder


class Nvml:
    """A libnvidia-ml.so.1 in `folder`, which a process finds given `env`. The keys of its state are in nvml.c."""

    def __init__(self, folder, model=H100, gpus=1, without=(), installed=True):
        self._folder = Path(folder)
        self._state = {}
        self._without = without
        self.env = {"LD_LIBRARY_PATH": str(folder), "NVML_DOUBLE_STATE": str(self._folder / "nvml-state")}
        self.set(**model, gpus=gpus)
        # The loader gives up at an empty file, and so never goes on to a real driver.
        (self._folder / "libnvidia-ml.so.1").touch()
        if installed:
            self.install()

    def install(self):
        exports = self._folder / "exports"
        exports.write_text(f"{{ global: nvml*; local: {'; '.join([*self._without, '*'])}; }};")
        draft = self._folder / "draft.so"
        subprocess.run(["cc", "-shared", _nvml_object()[0], f"-Wl,--version-script={exports}", "-o", draft], check=True)
        draft.rename(self._folder / "libnvidia-ml.so.1")

    def set(self, gpu=None, **state):
        """Changes all GPUs, or one. None removes a key."""
        self._state.update({key if gpu is None else f"{gpu}.{key}": value for key, value in state.items()})
        lines = [f"{key} {value}\n" for key, value in self._state.items() if value is not None]
        _replace(self._folder / "nvml-state", "".join(lines).encode())

    def fail(self, code, function=None, gpu=None):
        self.set(gpu, **{f"fail.{function}" if function else "fail": code})

    def hang(self, function, hangs=True):
        self.set(**{f"hang.{function}": int(hangs)})


class Sysfs:
    """A folder for `--sysfs`. The layout of a GPU's files follows real Radeons'; the values are made up."""

    def __init__(self, folder):
        self.root = Path(folder, "sys")
        self.env = {"MFUD_SYSFS": str(self.root)}

    def write(self, folder, files):
        """None leaves a file out."""
        for name, value in files.items():
            if value is not None:
                (self.root / folder / name).parent.mkdir(parents=True, exist_ok=True)
                _replace(self.root / folder / name, f"{value}\n".encode())

    def amd_gpu(self, card, address, pci_id="74A1", changes=None):
        """By default a busy MI300X, which has no edge temperature and no average power."""
        sensors = {
            "power1_input": 700_000_000,
            "power1_cap": 750_000_000,
            "temp2_label": "junction",
            "temp2_input": 71_000,
            "temp3_label": "mem",
            "temp3_input": 58_000,
            "freq1_input": 1_900_000_000,
            "freq2_input": 1_300_000_000,
        }
        files = {
            "gpu_busy_percent": 97,
            "mem_info_vram_used": 144 * GIB,
            "mem_info_vram_total": 192 * GIB,
            "current_compute_partition": "SPX",
            "power/runtime_status": "active",
            **{f"hwmon/hwmon4/{name}": value for name, value in sensors.items()},
            **(changes or {}),
            "uevent": f"DRIVER=amdgpu\nPCI_CLASS=120000\nPCI_ID=1002:{pci_id}\nPCI_SLOT_NAME={address}",
        }
        self.write(f"class/drm/card{card}/device", files)


def neuron_report(name):
    """The first report of a synthetic file, to be changed and played."""
    return json.loads((NEURON_DATA / f"synthetic-{name}.jsonl").read_text().splitlines()[0])


class NeuronMonitor:
    """A program for `--neuron-monitor`. If `wrapped`, a shell stays between mfud and the double."""

    def __init__(self, folder, *reports, mode="repeat", wrapped=False):
        self._folder = Path(folder)
        self.program = self._folder / "neuron-monitor"
        double = shlex.join([sys.executable, "-S", str(DOUBLES / "neuron_monitor.py")])
        launch = f'{double} "$@"\nexit $?' if wrapped else f'exec {double} "$@"'
        self.program.write_text(f"#!/bin/sh\nexport NEURON_DOUBLE={shlex.quote(str(folder))}\n{launch}\n")
        self.program.chmod(0o755)
        (self._folder / "starts").touch()
        self.play(*reports, mode=mode)

    def play(self, *reports, mode="repeat"):
        """Reports are dicts, or bytes to print as they are."""
        lines = [line if isinstance(line, bytes) else json.dumps(line).encode() + b"\n" for line in reports]
        _replace(self._folder / "reports", b"".join(lines))
        _replace(self._folder / "mode", mode.encode())

    @property
    def starts(self):
        return [json.loads(line) for line in (self._folder / "starts").read_text().splitlines()]

    def running(self):
        """The pids of its lives that have not ended."""
        return [start["pid"] for start in self.starts if _is_alive(start["pid"])]


def _is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


def neuron_captures():
    """Real captures, which are not ours to ship: those in the folder that MFUD_TEST_NEURON_CAPTURES names, if any."""
    folder = os.environ.get("MFUD_TEST_NEURON_CAPTURES")
    return sorted(Path(folder).glob("trn1*.jsonl")) if folder else []
