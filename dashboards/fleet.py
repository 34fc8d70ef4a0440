"""Fleet: which runs lose the most."""

from grafana_foundation_sdk.builders.dashboard import Dashboard

from dashboards.panels import RATIO, Column, Panels, figure, graph, listing, page, row_link, stack

HERE = '{namespace=~"$namespace"}'
DEVICES = f"run:mfud_devices:sum{HERE}"
WALL_CLOCK_MFU = f"run:mfud_wall_clock_mfu:ratio_rate5m{HERE}"
LOST = f"run:mfud_lost_devices:rate5m{HERE}"
RUN_NAME = "{{namespace}} {{run}}"


def device_hours(devices: str) -> str:
    """A number of devices, summed over the chosen time a minute at a time."""
    return f"sum_over_time(({devices})[$__range:1m]) / 60"


def by_run(series: str) -> str:
    return f"max by (namespace, run) ({series})"


def build() -> Dashboard:
    under_baseline = f"{DEVICES} * clamp_min(run:mfud_mfu_baseline:avg - {WALL_CLOCK_MFU}, 0)"
    columns = [
        Column("Device-hours lost", "short", by_run(device_hours(LOST))),
        Column("Under baseline", "short", by_run(device_hours(under_baseline))),
        Column("Devices", "none", by_run(DEVICES)),
        Column("MFU", RATIO, by_run(f"run:mfud_mfu:ratio_rate5m{HERE}")),
        Column("Goodput", RATIO, by_run(f"run:mfud_goodput:ratio_rate5m{HERE}")),
        Column("Coverage", RATIO, by_run(f"run:mfud_coverage:ratio{HERE}")),
    ]
    panels: Panels = [
        figure("Runs", "Runs with a connected rank.", "none", f"count(run:mfud_connected_ranks:count{HERE})"),
        figure("Devices", "GPUs and logical NeuronCores that runs hold.", "none", f"sum({DEVICES})"),
        figure(
            "Wall-clock MFU",
            "Model FLOPs of the last 5 minutes over the peak, pauses and hangs included. Runs weigh by their devices.",
            RATIO,
            f"sum({WALL_CLOCK_MFU} * {DEVICES}) / sum({DEVICES} and {WALL_CLOCK_MFU})",
        ),
        figure(
            "Device-hours lost",
            "Device time that did not turn into model FLOPs, in the chosen time.",
            "short",
            f"sum({device_hours(LOST)})",
        ),
        figure(
            "Regressions",
            "Runs whose MFU is under their baseline now.",
            "none",
            f"count({by_run(f'run:mfud_regression:explained{HERE}')}) or 0 * count({DEVICES})",
        ),
        figure(
            "Ranks in trouble",
            "Ranks that are stalled or lost.",
            "none",
            f'sum(run:mfud_ranks:count{{namespace=~"$namespace",state=~"stalled|lost"}}) or 0 * count({DEVICES})',
        ),
        listing(
            "Runs by device-hours lost",
            "Lost is devices times hours times one minus wall-clock MFU. Under baseline is the part of it that "
            "pauses, hangs and regressions took. Both cover the chosen time; the rest is now.",
            columns,
            {"run": row_link("run", "run")},
        ).height(12),
        stack(
            "Devices' worth of peak lost",
            "The ten runs that lose the most at each moment.",
            "short",
            {RUN_NAME: f"topk(10, {LOST})"},
        ),
        graph(
            "MFU",
            "The ten largest runs, over 5 minutes of training time.",
            RATIO,
            {RUN_NAME: f"run:mfud_mfu:ratio_rate5m{HERE} and topk(10, {DEVICES})"},
        ),
    ]
    return page("Fleet", "All runs, ranked by the device-hours that they lose.", "24h", panels)
