"""A synchronous training job over several real daemons, simulated by one thread in real time."""

import contextlib
import threading
import time

TOKENS_PER_SECOND_AT_PEAK = 20_000  # by BASE_HELLO's cost and peak


class Job:
    """Use it in a `with` block. Rank `r` reaches `mfu(r)` in steps that no rank delays.

    Its clock is the sum of its step times, so the figures are exact however late the thread runs.
    """

    def __init__(self, daemons, ranks_per_node, step_seconds, mfu=lambda rank: 0.4, hello=lambda rank: {}):
        self.data_wait = {}  # seconds by which these ranks delay each step
        self._daemons = [daemon for daemon in daemons for _ in range(ranks_per_node)]
        self._step_seconds, self._mfu, self._hello = step_seconds, mfu, hello
        self._links = {}
        self._waited = [0.0] * len(self._daemons)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._train)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopping.set()
        self._thread.join()

    def _train(self):
        began, step, t = time.monotonic(), 0, 0.0
        while not self._stopping.wait(began + t - time.monotonic()):
            for rank in range(len(self._daemons)):
                self._report(rank, step, t)
            delays = dict(self.data_wait)
            for rank, seconds in delays.items():
                self._waited[rank] += seconds
            step, t = step + 1, t + self._step_seconds + max(delays.values(), default=0)
        for link in self._links.values():
            with contextlib.suppress(OSError):
                link.bye()

    def _report(self, rank, step, t):
        """Like the client, it drops a report that cannot be sent, and connects again for the next."""
        busy = step * self._step_seconds
        tokens = step * round(self._step_seconds * self._mfu(rank) * TOKENS_PER_SECOND_AT_PEAK)
        try:
            if rank not in self._links:
                hello = {"run": "llama", "rank": rank, "world_size": len(self._daemons), "attempt": "1", "log_every": 2}
                self._links[rank] = self._daemons[rank].rank(**{**hello, **self._hello(rank)})
            self._links[rank].report(step, t, tokens, forward=0.3 * busy, data_wait=self._waited[rank])
        except OSError:
            self._links.pop(rank, None)
