"""What the dashboards agree on: the colour of each thing, and the queries for a run's state and device-hours."""

GROWTH = "run_share:mfud_device_seconds:growth"
PRICED = "model|padding|recomputation|data_wait|throttling|remainder"
NOT_TRAINING = "warmup|restart|checkpoint|eval|other_pauses|silent"
LOST = f"padding|recomputation|data_wait|throttling|remainder|{NOT_TRAINING}"
SHARES_EXPLAINED = (
    "The remainder is the rest of training time, which the parts of the step and the findings explain. "
    "Silent is a hang, or a pause that has not ended yet. Unpriced is training that has no MFU."
)

# From calm to grave. The whole numbers are those of run:mfud_state:code, and `state` adds the others.
GONE, STARTING, FAULTY = 0.5, 1.5, 3.5
STATES: dict[float, tuple[str, str]] = {
    0: ("Finished", "blue"),
    GONE: ("Gone", "#6e6e6e"),
    1: ("Training", "green"),
    STARTING: ("Starting", "super-light-blue"),
    2: ("Paused", "purple"),
    3: ("Slow", "orange"),
    FAULTY: ("Device fault", "dark-orange"),
    4: ("Stalled", "red"),
    5: ("Lost", "dark-red"),
}
RANK_STATES = [0, 1, 2, 4, 5]
FAULTS_BY_CODE: dict[float, tuple[str, str]] = {
    0: ("Healthy", "green"),
    1: ("Throttled", "orange"),
    2: ("Xid", "red"),
    3: ("ECC error", "red"),
    4: ("Lost", "dark-red"),
}

# The kinds of regression and finding, and the faults of devices.
CAUSES = {
    "data_wait": ("Waiting for data", "orange"),
    "padding": ("Padding", "yellow"),
    "throttling": ("Throttling", "dark-orange"),
    "straggler": ("A slow rank", "light-red"),
    "workload_change": ("A changed workload", "light-blue"),
    "unknown": ("Not known", "#8e8e8e"),
    "restart": ("Slower since a restart", "dark-red"),
    "garbage_collection": ("Garbage collection", "dark-yellow"),
    "host_contention": ("Contention for CPUs", "super-light-red"),
    "allocator": ("The memory allocator", "dark-purple"),
    "recompilation": ("Recompilation", "super-light-blue"),
    "shared_device": ("A shared device", "semi-dark-red"),
    "recomputation": ("Recomputation", "super-light-green"),
    "precision": ("A slow precision", "super-light-purple"),
    "length_imbalance": ("Uneven lengths", "super-light-yellow"),
    "launch_bound": ("Kernel launches", "super-light-orange"),
    "forward": ("The forward pass", "green"),
    "backward": ("The backward pass", "blue"),
    "optimizer": ("The optimizer", "purple"),
    "generation": ("Generation", "#3fb8af"),
    "between_steps": ("Work between steps", "#6e7f91"),
    "memory_bound": ("Memory bandwidth", "dark-blue"),
    "unaligned": ("Unaligned shapes", "dark-green"),
    "unfused_attention": ("Unfused attention", "#c77cb5"),
    "communication": ("Communication", "#1f8a8a"),
    "copies": ("Copies", "#a9825a"),
    "synchronization": ("Synchronization", "#b5b5b5"),
    "throttled": ("A throttled device", "orange"),
    "xid": ("An Xid error", "red"),
    "ecc": ("An ECC error", "red"),
    "lost": ("A lost device", "dark-red"),
}

_KINDS = {kind: color for kind, (_, color) in CAUSES.items()}
_PARTS = ["forward", "backward", "optimizer", "generation", "between_steps"]
# By the label that names a series; `line` has the series with a fixed name.
COLORS = {
    "state": {STATES[code][0].lower(): STATES[code][1] for code in RANK_STATES},
    "kind": _KINDS,
    "part": {"data": _KINDS["data_wait"], **{part: _KINDS[part] for part in _PARTS}},
    "share": {
        "model": "green",
        "remainder": "#6e7f91",
        "padding": "yellow",
        "recomputation": "super-light-green",
        "data_wait": "orange",
        "throttling": "dark-orange",
        "unpriced": "#b5b5b5",
        "other_pauses": "super-light-purple",
        "silent": "red",
        "warmup": "super-light-blue",
        "restart": "dark-red",
        "checkpoint": "purple",
        "eval": "blue",
    },
    "line": {
        "model": "green",
        "train": "green",
        "MFU": "green",
        "Last window": "super-light-green",
        "Baseline": "#8e8e8e",
        "Wall clock": "blue",
        "HFU": "yellow",
        "OFU": "purple",
        "Full attention": "light-blue",
        "Step": "blue",
        "Cap": "#8e8e8e",
        "Xid": "red",
        "ECC, uncorrected": "dark-red",
        "ECC, corrected": "blue",
        "Idle": "blue",
        "Untracked": "orange",
    },
}


def device_hours(selector: str, by: str = "", shares: str = ".*") -> str:
    return f'(sum by ({by}) (sum_over_time({GROWTH}{{{selector},share=~"{shares}"}}[$__range])) / 3600)'


def recent(selector: str, shares: str = ".*", by: str = "") -> str:
    """The device-seconds of the last 5 minutes."""
    return f'sum by ({by}) (sum_over_time({GROWTH}{{{selector},share=~"{shares}"}}[5m]))'


def state(selector: str) -> str:
    """The state now; else how the run ended in the chosen range, or that nobody saw its end."""
    now = f"run:mfud_state:code{{{selector}}}"
    last = f"last_over_time({now}[$__range])"
    choices = [
        f"0 * ({now} > 0 < 4) + {FAULTY} and on (namespace, run) {_faults(selector)}",
        f'0 * ({now} == 1) + {STARTING} and on (namespace, run) mfud_mfu_unavailable{{{selector},reason="warmup"}}',
        now,
        f"{last} == 0",
        f"{last} == 5",
        f"0 * {last} + {GONE}",
    ]
    return f"max by (namespace, run) ({' or '.join(choices)})"


def training(selector: str) -> str:
    """The runs whose last window still says how they do."""
    return f"(run:mfud_state:code{{{selector}}} > 0 < 4)"


def cause(selector: str) -> str:
    """One series for each run in trouble, with words or a key of `CAUSES` in the label `text`."""
    stall, failure = f"run:mfud_stall_culprit:info{{{selector}}}", f"run:mfud_first_failure:time{{{selector}}}"
    return _first(
        _worded(stall, "part", "(.+)", "Hang in $1"),
        _worded(stall, "part", "", "Hang"),
        _worded(f"run_device:mfud_fault:fatal{{{selector}}}", "fault", "(.+)", "$1", among=failure),
        _worded(failure, "rank", "", "A node fell silent"),
        _worded(failure, "exception", "(.+)", "$1"),
        _worded(failure, "exception", "", "Killed or preempted"),
        _worded(f"run:mfud_silent_node:time{{{selector}}}", "rank", "", "A node fell silent"),
        _worded(_faults(selector), "fault", "(.+)", "$1"),
        _worded(f'run:mfud_ranks:count{{{selector},state="stalled"}}', "rank", "", "Hang"),
        _worded(f"run:mfud_regression:explained{{{selector}}}", "cause", "(.+)", "$1"),
    )


def culprit(selector: str) -> str:
    """Like `cause`. A machine goes by its node's name, and otherwise by its daemon's."""
    records = ["stall_culprit:info", "first_failure:time", "silent_node:time"]
    slow = f"run:mfud_regression:explained{{{selector}}}"
    choices = [
        *(f"run:mfud_{record}{{{selector}}}" for record in records),
        _faults(selector),
        f'label_replace(count by (namespace, run) ({slow}) > 1, "node", "Several nodes", "", "")',
        slow,
    ]
    found = f"topk by (namespace, run) (1, {' or on (namespace, run) '.join(choices)})"
    text = f'label_join({machine(found)}, "text", ";", "device", "rank", "machine")'
    for pattern, words in [(";;(.*)", "$1"), (";(.+);(.*)", "Rank $1 on $2"), ("(.+);;(.*)", "Device $1 on $2")]:
        text = f'label_replace({text}, "text", "{words}", "text", "{pattern}")'
    return f'(group by (namespace, run, text) ({text}) unless on (text) label_replace(vector(1), "text", "", "", ""))'


def machine(series: str) -> str:
    """`series` with the label `machine`: the name of its node, or else of its daemon."""
    by_daemon = f'label_replace({series}, "machine", "$1", "instance", "(.+)")'
    return f'label_replace({by_daemon}, "machine", "$1", "node", "(.+)")'


def _faults(selector: str) -> str:
    """Throttling is left to the regression that it causes."""
    return f'run_device:mfud_fault:info{{{selector},run!="",fault!="throttled"}}'


def _worded(series: str, label: str, pattern: str, words: str, among: str = "") -> str:
    """Those of `series` whose `label` fits `pattern`, for all runs or those of `among`."""
    worded = f'label_replace({series[:-1]},{label}=~"{pattern}"}}, "text", "{words}", "{label}", "{pattern}")'
    return f"{worded} and on (namespace, run) {among}" if among else worded


def _first(*choices: str) -> str:
    return f"topk by (namespace, run) (1, group by (namespace, run, text) ({' or on (namespace, run) '.join(choices)}))"
