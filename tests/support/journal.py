"""Journals for tests: read by the real binary, and written from the documented format where a test needs a clock."""

import json

from support.daemon import BASE_HELLO
from support.process import eventually, mfud

EPOCH = 1_800_000_000  # 2027-01-15 08:00:00 UTC
SETTINGS = {"peaks": [], "stall_after_seconds": 60, "linger_seconds": 60}


def report(*args):
    return json.loads(mfud("report", "--json", *args).stdout)


def only_run(*args):
    (run,) = report(*args)["runs"]
    return run


def segments(folder):
    return sorted(folder.glob("*.jsonl"))


def until_written(folder, text):
    eventually(lambda: any(text in path.read_text() for path in segments(folder)), what=f"{text} in {folder}")


class Recording:
    """One daemon's journal. Its connections are numbered like their ranks."""

    def __init__(self, name="a", start=0, **header):
        self.name, self.now, self.records, self._totals = name, EPOCH + start, [], {}
        self.add("mfud_journal", v=1, recording=name, segment=1, host=name, mfud="0.1.0", gap=False, **header)
        self.add("state", settings=SETTINGS, devices=[], ranks=[])

    def add(self, kind, **fields):
        self.records.append({"type": kind, "time": self.now, **fields})

    def start(self, ranks=(0,), warmup_seconds=20, **hello):
        """Hellos, the baseline, and one step of warm-up."""
        hello = {key: value for key, value in {**BASE_HELLO, "log_every": 1, **hello}.items() if value is not None}
        self._totals = {rank: {"step": hello.get("first_step", 0), "t": 0, "tokens": 0} for rank in ranks}
        for rank, totals in self._totals.items():
            self.add("hello", connection=rank, hello={**hello, "rank": rank})
            self.add("step", connection=rank, report=dict(totals))
        return self.train([warmup_seconds])

    def train(self, step_seconds, tokens=8000, data_wait=None):
        """One step for each duration. `data_wait` maps ranks to the seconds of a step that they wait."""
        for seconds in step_seconds:
            self.now += seconds
            for rank, totals in self._totals.items():
                totals.update(step=totals["step"] + 1, t=totals["t"] + seconds, tokens=totals["tokens"] + tokens)
                totals["data_wait"] = totals.get("data_wait", 0) + (data_wait or {}).get(rank, 0)
                self.add("step", connection=rank, report=dict(totals))
        return self

    def leave(self, how="bye"):
        for rank in self._totals:
            self.add(how, connection=rank)
        return self

    def write(self, folder):
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{self.name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in self.records))
        return folder
