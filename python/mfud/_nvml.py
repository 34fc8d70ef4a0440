"""Which GPU a CUDA ordinal means, from NVML: unlike CUDA, it creates no context and does not spoil a later fork."""

from __future__ import annotations

import ctypes
import functools
import os

_TEXT_BYTES = 96  # NVML_DEVICE_NAME_V2_BUFFER_SIZE and NVML_DEVICE_UUID_V2_BUFFER_SIZE


def visible_gpus() -> list[dict[str, str]]:
    """`name` and `uuid` of each GPU in CUDA's order. An entry holds only what is certain, which may be nothing."""
    gpus = _all_gpus()
    # CUDA puts the fastest first, and NVML goes by bus: only among equals is that the same order.
    same_order = os.environ.get("CUDA_DEVICE_ORDER") == "PCI_BUS_ID" or len({gpu.get("name") for gpu in gpus}) == 1
    by_index = gpus if same_order else [{} for _ in gpus]
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen is None:
        return by_index
    visible = []
    for entry in map(str.strip, chosen.split(",")):
        matches = [gpu for gpu in gpus if entry.startswith("GPU-") and gpu.get("uuid", "").startswith(entry)]
        if entry.isdecimal() and int(entry) < len(gpus):
            visible.append(by_index[int(entry)])
        elif entry.startswith("MIG-"):
            visible.append({"name": "MIG instance", "uuid": entry})  # the whole GPU's peak would be wrong for it
        elif len(matches) == 1:
            visible.append(matches[0])
        else:
            break  # as in CUDA, an invalid entry ends the list
    return visible


@functools.cache
def _all_gpus() -> list[dict[str, str]]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
        if nvml.nvmlInit_v2():
            return []
        try:
            count = ctypes.c_uint()
            nvml.nvmlDeviceGetCount_v2(ctypes.byref(count))
            return [_identify(nvml, index) for index in range(count.value)]
        finally:
            nvml.nvmlShutdown()
    except (OSError, AttributeError):
        return []


def _identify(nvml: ctypes.CDLL, index: int) -> dict[str, str]:
    handle = ctypes.c_void_p()
    name, uuid = ctypes.create_string_buffer(_TEXT_BYTES), ctypes.create_string_buffer(_TEXT_BYTES)
    if (
        nvml.nvmlDeviceGetHandleByIndex_v2(index, ctypes.byref(handle))
        or nvml.nvmlDeviceGetName(handle, name, _TEXT_BYTES)
        or nvml.nvmlDeviceGetUUID(handle, uuid, _TEXT_BYTES)
    ):
        return {}
    mig, pending = ctypes.c_uint(), ctypes.c_uint()
    get_mig_mode = getattr(nvml, "nvmlDeviceGetMigMode", None)
    if get_mig_mode and not get_mig_mode(handle, ctypes.byref(mig), ctypes.byref(pending)) and mig.value:
        return {"name": "MIG instance"}
    return {"name": name.value.decode(errors="replace"), "uuid": uuid.value.decode(errors="replace")}
