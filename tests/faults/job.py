"""A job of real trainers, and an account of what the daemon must show of it."""

import collections
import random
import subprocess
import sys

from pytest import approx
from training.wire import CLIENT_ENV

from faults import trainer
from support.process import eventually

WINDOW = 10


class Job:
    def __init__(self, daemon, seed):
        self.daemon, self.seed = daemon, seed
        self.trainers = []
        self.step = self.tokens_trained = 0
        self.forget()
        self.start(world_size=2, first_step=0)

    def forget(self):
        """A new daemon counts what is done from now on."""
        self._counters = collections.defaultdict(collections.Counter)
        self._highest_step = collections.Counter(dict.fromkeys(range(len(self.trainers)), self.step))

    def start(self, world_size, first_step):
        self.step = self._first_step = first_step
        self._undisturbed = [trainer.Model(random.Random(self.seed + rank)) for rank in range(world_size)]
        env = {**CLIENT_ENV, "MFUD_SOCKET": str(self.daemon.socket)}
        for rank in range(world_size):
            command = [sys.executable, "-S", trainer.__file__, *map(str, (self.seed, rank, world_size, first_step))]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            self.trainers.append(subprocess.Popen(command, env=env, text=True, **pipes))
            self._highest_step[rank] = max(first_step, self._highest_step[rank])
        self.train(0)

    def tell(self, command, number):
        for process in self.trainers:
            print(command, number, file=process.stdin, flush=True)
        return [process.stdout.readline().strip() for process in self.trainers]

    def train(self, steps):
        """Returns when every trainer has done the steps, with the result that it would have had without mfud."""
        results = self.tell("train", steps)
        assert results == [model.train_to(self.step + steps) for model in self._undisturbed]
        for step in range(self.step + 1, self.step + steps + 1):
            for rank in range(len(self.trainers)):
                self._book(rank, step)
        self.step += steps

    def _book(self, rank, step):
        counters, (tokens, seconds) = self._counters[rank], trainer.work(self.seed, rank, step)
        counters.update(tokens=tokens, steps=1, redone_steps=int(step <= self._highest_step[rank]))
        if step > self._first_step + 1:
            counters.update(model_flops=tokens * trainer.FLOPS_PER_TOKEN, peak_flops=capacity(seconds))
        self._highest_step[rank] = max(step, self._highest_step[rank])
        self.tokens_trained += tokens

    def check(self):
        """Trains on, and compares every counter and the last window with the account."""
        self.train(WINDOW - self.step % WINDOW)
        self._until(lambda scrape: scrape.sum("mfud_steps_total", run="r") >= self._steps())
        self.train(WINDOW)
        scrape = self._until(lambda scrape: scrape.get("mfud_step", run="r") == self.step)
        for rank, counters in self._counters.items():
            shown = {name: scrape.get(f"mfud_{name}_total", run="r", rank=rank) for name in counters}
            assert shown == approx(dict(counters), rel=1e-9), rank
        ranks, steps = range(len(self.trainers)), range(self.step - WINDOW + 1, self.step + 1)
        tokens, seconds = map(sum, zip(*(trainer.work(self.seed, rank, step) for rank in ranks for step in steps)))
        assert scrape.get("mfud_mfu_ratio", run="r") == approx(tokens * trainer.FLOPS_PER_TOKEN / capacity(seconds))
        assert scrape.get("mfud_tokens_per_second_per_device", run="r") == approx(tokens / seconds)
        states = [sample.labels["state"] for sample in scrape.all("mfud_rank_state", run="r") if sample.value]
        assert states == ["training"] * len(ranks)

    def _steps(self):
        return sum(counters["steps"] for counters in self._counters.values())

    def _until(self, wanted):
        def probe():
            self.train(0)  # The client has no thread: it sends its backlog when it is called.
            return wanted(scrape := self.daemon.scrape()) and scrape

        return eventually(probe, 60, lambda: f"{self._counters} in {self.daemon.runs()['r']['ranks']}")

    def end(self):
        """Waits for the trainers, and returns their exit statuses."""
        ended, self.trainers = self.trainers, []
        for process in ended:
            assert "Traceback" not in process.communicate(timeout=60)[1]
        return [process.returncode for process in ended]


def capacity(seconds):
    return seconds * trainer.PEAK_TFLOPS * 1e12
