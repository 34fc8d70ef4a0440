"""What the dashboards agree on: the colour of each thing, and the queries for a run's state and device-hours."""

GROWTH = "run_share:mfud_device_seconds:growth"
PRICED = "model|padding|recomputation|data_wait|throttling|remainder"
LOST = "padding|recomputation|data_wait|throttling|remainder|warmup|restart|checkpoint|eval|other_pauses|silent"
SHARES_EXPLAINED = (
    "The remainder is communication, kernels that memory limits, and gaps between kernels. "
    "Silent is a hang, or a pause that has not ended yet. Unpriced is training that has no MFU."
)

# The values of run:mfud_state:code, and 6 for a run whose end nobody saw.
STATES = {
    0: ("Finished", "blue"),
    1: ("Training", "green"),
    2: ("Paused", "purple"),
    3: ("Slow", "orange"),
    4: ("Stalled", "red"),
    5: ("Lost", "dark-red"),
    6: ("Gone", "#6e6e6e"),
}
FAULTS_BY_CODE = {
    0: ("Healthy", "green"),
    1: ("Throttled", "orange"),
    2: ("Xid", "red"),
    3: ("ECC error", "red"),
    4: ("Lost", "dark-red"),
}

_PHASES = {"warmup": "super-light-blue", "restart": "dark-red", "checkpoint": "purple", "eval": "blue"}
# By the label that names a series; `line` has the series with a fixed name.
COLORS = {
    "state": {word.lower(): color for word, color in STATES.values()},
    "phase": {"train": "green", **_PHASES},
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
        **_PHASES,
    },
    "line": {
        "MFU": "green",
        "Last window": "super-light-green",
        "Baseline": "#8e8e8e",
        "Wall clock": "blue",
        "Idle": "blue",
        "Untracked": "orange",
    },
}


def device_hours(selector: str, by: str = "", shares: str = ".*") -> str:
    return f'(sum by ({by}) (sum_over_time({GROWTH}{{{selector},share=~"{shares}"}}[$__range])) / 3600)'


def state(selector: str) -> str:
    """The state now; else how the run ended in the chosen range."""
    now = f"run:mfud_state:code{{{selector}}}"
    last = f"last_over_time({now}[$__range])"
    return f"max by (namespace, run) ({now} or {last} == 0 or {last} == 5 or 0 * {last} + 6)"


def cause(selector: str) -> str:
    """One series for each run in trouble, with words in the label `text`."""
    stall, failure = f"run:mfud_stall_culprit:info{{{selector}}}", f"run:mfud_first_failure:time{{{selector}}}"
    return _first(
        _worded(stall, "part", "(.+)", "Hang in $1"),
        _worded(stall, "part", "", "Hang"),
        _worded(failure, "rank", "", "A node fell silent"),
        _worded(failure, "exception", "(.+)", "$1"),
        _worded(failure, "exception", "", "Killed or preempted"),
        _worded(f"run:mfud_silent_node:time{{{selector}}}", "rank", "", "A node fell silent"),
        _worded(f'run:mfud_ranks:count{{{selector},state="stalled"}}', "rank", "", "Hang"),
        _worded(f"run:mfud_regression:explained{{{selector}}}", "cause", "(.+)", "$1"),
    )


def culprit(selector: str) -> str:
    """Like `cause`. A machine goes by its node's name, and otherwise by its daemon's."""
    records = ["stall_culprit:info", "first_failure:time", "silent_node:time", "regression:explained"]
    found = " or on (namespace, run) ".join(f"run:mfud_{record}{{{selector}}}" for record in records)
    text = f'label_join(topk by (namespace, run) (1, {found}), "text", ";", "rank", "node", "instance")'
    for pattern, words in [("(.*);(?:([^;]+);.*|;(.+))", "Rank $1 on $2$3"), ("Rank  on (.*)", "$1"), (".*;.*", "")]:
        text = f'label_replace({text}, "text", "{words}", "text", "{pattern}")'
    return f'(group by (namespace, run, text) ({text}) unless on (text) label_replace(vector(1), "text", "", "", ""))'


def _worded(series: str, label: str, pattern: str, words: str) -> str:
    """Those of `series` whose `label` fits `pattern`."""
    return f'label_replace({series[:-1]},{label}=~"{pattern}"}}, "text", "{words}", "{label}", "{pattern}")'


def _first(*choices: str) -> str:
    return f"topk by (namespace, run) (1, group by (namespace, run, text) ({' or on (namespace, run) '.join(choices)}))"
