"""Devices: the accelerators, disks and samplers of one node."""

from grafana_foundation_sdk.builders import timeseries
from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.meanings import FAULTS_BY_CODE
from dashboards.panels import RATIO, Column, Panels, graph, listing, page, row_link, variable

NODE = 'namespace=~"$namespace",node=~"$node",instance="$instance"'
HERE = f"{{{NODE}}}"
FAULTS = 'reason=~".*thermal|hw_slowdown|power_brake"'


def per_device(title: str, description: str, unit: str, metric: str) -> timeseries.Panel:
    return graph(title, description, unit, {"{{device}}": f"mfud_device_{metric}{HERE}"}, width=8)


def inventory() -> Panels:
    def by_device(series: str) -> str:
        named = f"{series}{HERE} * on (namespace, instance, device) group_left (device_name) mfud_device_info{HERE}"
        return f"max by (device, device_name) ({named})"

    faults = (
        f'{code} * group by (device) (instance_device:mfud_fault:seen{{{NODE},fault="{fault}"}})'
        for code, fault in [(4, "lost"), (3, "ecc"), (2, "xid"), (1, "throttled")]
    )
    seen = f"group by (device, device_name) (mfud_device_info{HERE})"
    devices = [
        Column(
            "Health",
            "none",
            f"{seen} * on (device) group_left () ({' or '.join(faults)}) or 0 * {seen}",
            FAULTS_BY_CODE,
        ),
        Column("Utilization", RATIO, by_device("mfud_device_utilization_ratio")),
        Column("Memory", RATIO, by_device("mfud_device_memory_used_ratio")),
        Column("OFU", RATIO, by_device("mfud_device_ofu_ratio")),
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
        .span(14)
        .height(11),
        listing(
            "Ranks",
            "A run's name leads to its dashboard.",
            {"device": "Device", "namespace": "Namespace", "run": "Run", "rank": "Rank"},
            [ranks],
            {"run": row_link("run", "namespace", "run")},
        )
        .span(10)
        .height(11),
    ]


def build() -> Dashboard:
    def growth(counter: str, by: str) -> str:
        return f"sum by ({by}) (increase({counter}[$__rate_interval]))"

    panels: Panels = [
        *inventory(),
        per_device("OFU", "How busy the matrix units are, by the hardware's counters.", RATIO, "ofu_ratio"),
        per_device("Utilization", "Time in which anything ran, however few its FLOPs.", RATIO, "utilization_ratio"),
        per_device("Memory", "How full a GPU, or a NeuronCore's bank, is.", RATIO, "memory_used_ratio"),
        graph(
            "Errors",
            "New Xid errors, ECC errors and errors in Neuron's executions. Corrected ones do no harm.",
            "short",
            {
                "Xid": growth(f"mfud_device_xid_events_total{HERE}", "instance"),
                "ECC, {{kind}}": f"{growth(f'mfud_device_ecc_errors_total{HERE}', 'kind')} "
                f"or {growth(f'mfud_neuron_ecc_errors_total{HERE}', 'kind')}",
                "{{kind}}": growth(f"mfud_neuron_execution_errors_total{HERE}", "kind"),
            },
        ),
        graph(
            "Sources",
            "Whether each source of readings works. One that the node has no driver for is left out.",
            "bool_on_off",
            {"{{source}}": f"mfud_source_up{HERE} unless mfud_source_absent == 1"},
        ),
    ]
    nvidia: Panels = [
        graph(
            "Power",
            "A well-fed GPU runs at its cap.",
            "watt",
            {"{{device}}": f"mfud_device_power_watts{HERE}", "Cap": f"min(mfud_device_power_limit_watts{HERE})"},
            width=8,
        ),
        per_device("Temperature", "That of the chip.", "celsius", "temperature_celsius"),
        per_device("Clock", "That of the streaming multiprocessors.", "hertz", "clock_hertz"),
        graph(
            "Throttled by a fault",
            "Devices that heat or their power supply slows. The power cap is normal, and left out.",
            "none",
            {"{{reason}}": f"sum by (reason) (mfud_device_throttled{{{NODE},{FAULTS}}})"},
        ),
        graph(
            "Links",
            "Traffic of all the node's GPUs.",
            "Bps",
            {"{{link}} {{direction}}": f"sum by (link, direction) (mfud_device_link_bytes_per_second{HERE})"},
        ),
    ]
    neuron: Panels = [
        graph(
            "Neuron memory by category",
            "The fullest core in each. Model code that keeps rising means that NEFFs pile up.",
            "bytes",
            {"{{category}}": f"max by (category) (mfud_device_memory_category_bytes{HERE})"},
            width=8,
        ),
        per_device("Loaded NEFFs", "Each new shape compiles another.", "none", "loaded_models"),
        graph(
            "Free disk",
            "Watched folders, such as a compile cache.",
            "bytes",
            {"{{folder}}": f"mfud_disk_free_bytes{HERE}"},
            width=8,
        ),
    ]
    return (
        page("Devices", "The accelerators of one node.", "3h", panels, NVIDIA=nvidia, Neuron=neuron)
        .with_variable(variable("namespace", "Namespace", "mfud_build_info", all_value=".*"))
        .with_variable(variable("node", "Node", 'mfud_build_info{namespace=~"$namespace"}', all_value=".*"))
        .with_variable(variable("instance", "Daemon", 'mfud_build_info{namespace=~"$namespace",node=~"$node"}'))
    )
