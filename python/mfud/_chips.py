"""Names for the accelerators that NVML does not know: AMD's, TPUs under torch-xla, and Trainium's logical cores."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any

from mfud import _job

# The compute units of a whole GPU. HIP gives a partition the same name, and fewer of them.
_INSTINCT_UNITS = {"MI300A": 228, "MI300X": 304, "MI325X": 304, "MI350X": 256, "MI355X": 256}

_GOOGLE = "0x1ae0"
_TPU_KINDS = {"0x005e": "TPU v4", "0x0063": "TPU v5e", "0x0062": "TPU v5p", "0x006f": "TPU v6e", "0x0076": "TPU7x"}


def amd_name(name: str, units: int | None) -> str:
    """HIP's name for a whole GPU, and for a partition a name that has no peak."""
    model = re.search(r"MI3\d\d[AX]", name.upper())
    whole = _INSTINCT_UNITS.get(model[0]) if model else None
    return f"{name} partition of {units} CUs" if whole and units and units < whole else name


def hip_gpu(properties: Any) -> dict[str, Any]:
    """The PCI address goes in `uuid`, as the daemon's sampler has it. HIP's own UUID is not always the driver's."""
    units = properties.multi_processor_count
    name = amd_name(properties.name, units)
    # Partitions have one address between them, and would pass for ranks that share a device.
    if name != properties.name or not hasattr(properties, "pci_bus_id"):
        return {"name": name}
    address = f"{properties.pci_domain_id:04x}:{properties.pci_bus_id:02x}:{properties.pci_device_id:02x}.0"
    if "Instinct" not in name and units in _INSTINCT_UNITS.values():
        return {"uuid": address}  # without libdrm's list of names HIP says "AMD Radeon Graphics"; the sampler knows
    return {"name": name, "uuid": address}


def xla_tpu(torch_xla: Any) -> dict[str, Any] | None:
    """The chip goes by its PCI id, since torch-xla would start its runtime or ask a metadata server to name it."""
    chips = (folder for folder in _sysfs().glob("bus/pci/devices/*") if _text(folder / "vendor") == _GOOGLE)
    name = next(filter(None, (_TPU_KINDS.get(_text(chip / "device")) for chip in chips)), None)
    if not name:
        return None
    if os.environ.get("XLA_USE_SPMD", "").upper() not in ("1", "ON", "YES", "TRUE", "Y"):
        return {"name": name}
    # Under SPMD one process drives all its devices. Across hosts, the batch that it sees may be its own or the job's.
    if torch_xla._XLAC._xla_runtime_is_initialized() and torch_xla.runtime.process_count() == 1:
        return {"name": name, "count": torch_xla.runtime.addressable_runtime_device_count()}
    return None


def trainium_core() -> dict[str, str]:
    """A name, if the rank sets its own LNC. The daemon's neuron-monitor, in another environment, may assume another."""
    if lnc := _lnc():
        for path in _sysfs().glob("devices/virtual/neuron_device/neuron*/info/architecture/device_name"):
            if re.fullmatch("Trainium[23]", chip := _text(path)):
                return {"name": f"{chip} core LNC={lnc}"}
    return {}


def at_own_lnc(name: str) -> str:
    """A declared `trn2` stands for a core at the default LNC=2, which has twice the peak of one at LNC=1."""
    return f"{name}-lnc1" if name.lower() in ("trn2", "trainium2") and _lnc() == 1 else name


def _lnc() -> int | None:
    return _job.number("NEURON_LOGICAL_NC_CONFIG", "NEURON_RT_VIRTUAL_CORE_SIZE")


def _sysfs() -> Path:
    return Path(os.environ.get("MFUD_SYSFS") or "/sys")


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
