"""Devices: the accelerators, disks and samplers of one node."""

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.meanings import FAULTS_BY_CODE, machine
from dashboards.panels import RATIO, Column, Panels, counts, graph, listing, page, phrase, row_link, variable, verdict

NODE = 'namespace=~"$namespace",node=~"$node",instance="$instance"'
HERE = f"{{{NODE}}}"
FAULTS = 'reason=~".*thermal|hw_slowdown|power_brake"'
ECC_KINDS = ["corrected", "uncorrected"]


def per_device(title: str, description: str, unit: str, metric: str) -> timeseries.Panel:
    return graph(title, description, unit, {"{{device}}": f"mfud_device_{metric}{HERE}"}, width=8)


def growth(counter: str, labels: str = "", by: str = "") -> str:
    return f"sum by ({by}) (increase({counter}{{{NODE}{labels}}}[$__rate_interval]))"


def health() -> str:
    faults = (
        f'{code} * group by (device) (instance_device:mfud_fault:seen{{{NODE},fault="{fault}"}})'
        for code, fault in [(4, "lost"), (3, "ecc"), (2, "xid"), (1, "throttled")]
    )
    seen = f"group by (device, device_name) (mfud_device_info{HERE})"
    return f"{seen} * on (device) group_left () ({' or '.join(faults)}) or 0 * {seen}"


def headline() -> Panels:
    daemon = machine(f"last_over_time(mfud_build_info{HERE}[$__range])")
    down = f"mfud_source_up{HERE} == 0 unless mfud_source_absent == 1"
    sources = [
        f'label_replace(topk(1, {down}), "text", "Cannot read $1", "source", "(.*)")',
        f'label_replace(mfud_build_info{HERE}, "text", "All work", "", "")',
        'label_replace(vector(1), "text", "The daemon is not seen", "", "")',
    ]
    # Neuron counts ECC errors by the chip, so they are on no device's row.
    chips = f'3 * group(instance_device:mfud_fault:seen{{{NODE},fault="ecc"}})'
    return [
        verdict("Health", "The worst of the node's devices.", f"max({health()} or {chips})", FAULTS_BY_CODE),
        phrase("Node", "Its name, or its daemon's.", f'label_replace({daemon}, "text", "$1", "machine", "(.*)")'),
        phrase("Sources", "Those of readings that the node has a driver for.", " or on () ".join(sources)),
    ]


def inventory() -> Panels:
    def by_device(metric: str) -> str:
        named = f"* on (namespace, instance, device) group_left (device_name) mfud_device_info{HERE}"
        return f"max by (device, device_name) (mfud_device_{metric}{HERE} {named})"

    # Grafana leaves out a column that has no data.
    devices = [
        Column("Health", "none", health(), FAULTS_BY_CODE),
        Column("OFU", RATIO, by_device("ofu_ratio")),
        Column("Busy", RATIO, by_device("utilization_ratio")),
        Column("Memory", RATIO, by_device("memory_used_ratio")),
        Column("Power", "watt", by_device("power_watts")),
        Column("Heat", "celsius", by_device("temperature_celsius")),
        Column("Clock", "hertz", by_device("clock_hertz")),
    ]
    ranks = Column(
        "MFU",
        RATIO,
        f"max by (namespace, run, rank, device) (mfud_rank_mfu_ratio{HERE} "
        f"* on (namespace, instance, run, rank) group_left (device) mfud_rank_info{HERE})",
    )
    return [
        listing(
            "Devices",
            "GPUs and logical NeuronCores that the daemon sees.",
            {"device": "Device", "device_name": "Model"},
            devices,
            {},
        )
        .span(16)
        .height(11),
        listing(
            "Ranks",
            "A run's name leads to its dashboard.",
            {"device": "Device", "namespace": "Namespace", "run": "Run", "rank": "Rank"},
            [ranks],
            {"run": row_link("run", "namespace", "run")},
        )
        .span(8)
        .height(11),
    ]


def gpu() -> Panels:
    power = {"{{device}}": f"mfud_device_power_watts{HERE}", "Cap": f"min(mfud_device_power_limit_watts{HERE})"}
    return [
        graph("Power", "A well-fed GPU runs at its cap.", "watt", power, width=8),
        per_device("Temperature", "That of the chip.", "celsius", "temperature_celsius"),
        per_device("Clock", "That of the compute units.", "hertz", "clock_hertz"),
    ]


def ofu() -> timeseries.Panel:
    return per_device("OFU", "How busy the matrix units are, by the hardware's counters.", RATIO, "ofu_ratio")


def nvidia() -> Panels:
    throttled = {"{{reason}}": f"sum by (reason) (mfud_device_throttled{{{NODE},{FAULTS}}})"}
    errors = {
        "Xid": growth("mfud_device_xid_events_total"),
        **{f"ECC, {kind}": growth("mfud_device_ecc_errors_total", f',kind="{kind}"') for kind in ECC_KINDS},
    }
    links = {"{{link}} {{direction}}": f"sum by (link, direction) (mfud_device_link_bytes_per_second{HERE})"}
    slowed = "Devices that heat or their power supply slows. The power cap is normal, and left out."
    return [
        *gpu(),
        ofu().no_value("Needs Hopper or newer").span(6),
        counts(graph("Throttled by a fault", slowed, "none", throttled, width=6)),
        counts(graph("Errors", "New Xid and ECC errors. Corrected ones do no harm.", "none", errors, width=6)),
        graph("Links", "Traffic of all the node's GPUs.", "Bps", links, width=6).no_value("Not reported"),
    ]


def neuron() -> Panels:
    errors = {
        "{{kind}}": growth("mfud_neuron_execution_errors_total", by="kind"),
        **{f"ECC, {kind}": growth("mfud_neuron_ecc_errors_total", f',kind="{kind}"') for kind in ECC_KINDS},
    }
    memory = {"{{category}}": f"max by (category) (mfud_device_memory_category_bytes{HERE})"}
    piling_up = "The fullest core in each. Model code that keeps rising means that NEFFs pile up."
    disk = {"{{folder}}": f"mfud_disk_free_bytes{HERE}"}
    return [
        ofu().span(12),
        counts(graph("Errors", "New errors in executions, and ECC errors.", "none", errors)),
        graph("Neuron memory by category", piling_up, "bytes", memory, width=8),
        counts(per_device("Loaded NEFFs", "Each new shape compiles another.", "none", "loaded_models")),
        graph("Free disk", "Watched folders, such as a compile cache.", "bytes", disk, width=8),
    ]


def build() -> Dashboard:
    """What is open at first has data for every vendor."""
    panels: Panels = [
        *headline(),
        *inventory(),
        per_device("Busy", "Time in which anything ran, however few its FLOPs.", RATIO, "utilization_ratio")
        .span(12)
        .max(1),
        per_device("Memory", "How full a GPU, or a NeuronCore's bank, is.", RATIO, "memory_used_ratio").span(12).max(1),
    ]
    return (
        page("Devices", "The accelerators of one node.", "3h", panels, NVIDIA=nvidia(), AMD=gpu(), Neuron=neuron())
        .with_variable(variable("namespace", "Namespace", "mfud_build_info", all_value=".*"))
        .with_variable(variable("node", "Node", 'mfud_build_info{namespace=~"$namespace"}', all_value=".*"))
        .with_variable(variable("instance", "Daemon", 'mfud_build_info{namespace=~"$namespace",node=~"$node"}'))
    )
