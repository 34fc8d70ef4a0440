"""What the client calls devices that cannot be had here. Each runtime is a double with the few calls that it needs."""

import json

import pytest
from training.wire import python

from support.hardware import Sysfs
from support.process import mfud

pytest_plugins = ["training.fixtures"]

ADDRESS = "0001:c6:00.0"
PCI = "pci_domain_id=1, pci_bus_id=198, pci_device_id=0"
GAUDI = "sys.modules['habana_frameworks.torch.hpu'] = Fake(is_initialized=lambda: 1, get_device_name=lambda: 'GAUDI2')"


def hip(name, units, pci=PCI):
    properties = f"Fake(name={name!r}, multi_processor_count={units}, {pci})"
    cuda = f"Fake(is_initialized=lambda: True, get_device_properties=lambda _: {properties})"
    return f"sys.modules['torch'] = Fake(cuda={cuda}, version=Fake(hip='6.4')); declared = 'cuda:0'"


def jax(platform, kind, more=""):
    devices = f"[Fake(platform={platform!r}, device_kind={kind!r}, {more})] * 4"
    return f"""sys.modules['jax._src.xla_bridge'] = Fake(_backends=[1])
sys.modules['jax'] = Fake(local_devices=lambda: {devices}, process_count=lambda: 1)"""


def xla(spmd=0, started=True, hosts=1):
    runtime = f"Fake(process_count=lambda: {hosts}, addressable_runtime_device_count=lambda: 4)" if started else None
    return f"""os.environ.update(PJRT_DEVICE='TPU', XLA_USE_SPMD='{spmd}')
sys.modules['torch_xla'] = Fake(_XLAC=Fake(_xla_runtime_is_initialized=lambda: {started}), runtime={runtime})"""


def neuron(lnc, declared=None):
    return f"os.environ.update(NEURON_RT_NUM_CORES='1', NEURON_LOGICAL_NC_CONFIG='{lnc}'); declared = {declared!r}"


CASES = {
    "hip": (hip("AMD Instinct MI300X VF", 304), {"name": "AMD Instinct MI300X VF", "uuid": ADDRESS}, 1307.4),
    "hip-old": (hip("AMD Instinct MI300A", 228, pci=""), {"name": "AMD Instinct MI300A"}, 980.6),
    "hip-cpx": (hip("AMD Instinct MI300X", 38), {"name": "AMD Instinct MI300X partition of 38 CUs"}, None),
    "hip-nameless": (hip("AMD Radeon Graphics", 304), {"uuid": ADDRESS}, None),
    "jax-tpu": (jax("tpu", "TPU v6 lite"), {"name": "TPU v6 lite", "count": 4}, 918),
    "jax-dpx": (
        jax("gpu", "AMD Instinct MI355X", "core_count=128"),
        {"name": "AMD Instinct MI355X partition of 128 CUs", "count": 4},
        None,
    ),
    "xla": (xla(started=False), {"name": "TPU v5e"}, 197),
    "xla-spmd": (xla(spmd=1), {"name": "TPU v5e", "count": 4}, 197),
    "xla-spmd-unstarted": (xla(spmd=1, started=False), {"name": "xla tpu"}, None),
    "xla-spmd-hosts": (xla(spmd=1, hosts=2), {"name": "xla tpu"}, None),
    "gaudi": (f"{GAUDI}; declared = 'hpu'", {"name": "GAUDI2"}, 432),
    "lnc1": (neuron(1), {"name": "Trainium2 core LNC=1", "count": 1}, 667 / 8),
    "lnc1-declared": (neuron(1, "trn2"), {"name": "trn2-lnc1", "count": 1}, 667 / 8),
    "lnc2-declared": (neuron(2, "trn2"), {"name": "trn2", "count": 1}, 667 / 4),
}


@pytest.mark.parametrize(("runtime", "expected", "bf16"), CASES.values(), ids=CASES)
def test_the_name_that_a_rank_sends_has_the_right_peak_or_none(recorder, tmp_path, runtime, expected, bf16):
    sysfs = Sysfs(tmp_path)
    sysfs.write("bus/pci/devices/0000:00:04.0", {"vendor": "0x1ae0", "device": "0x0042"})  # Google's network card
    sysfs.write("bus/pci/devices/0000:00:05.0", {"vendor": "0x8086", "device": "0x0062"})
    sysfs.write("bus/pci/devices/0000:00:06.0", {"vendor": "0x1ae0", "device": "0x0063"})
    sysfs.write("devices/virtual/neuron_device/neuron3/info/architecture", {"device_name": "Trainium2"})
    script = f"""import mfud, os, sys
from types import SimpleNamespace as Fake
declared = None
{runtime}
mfud.Tracker(device=declared)"""
    python(script, flags=["-S"], MFUD_SOCKET=recorder.path, **sysfs.env)
    assert recorder.messages()[0]["device"] == expected
    if "name" in expected:
        listed = mfud("devices", expected["name"], "--json", check=False).stdout
        assert (json.loads(listed)["devices"][0]["peak_tflops"]["bf16"] if listed else None) == bf16
