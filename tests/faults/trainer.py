"""A small trainer with the real client. It takes a command from each line of its input, and answers with its result.

Its clock is simulated, so that the seed alone says what the daemon must count.
"""

import gc
import os
import random
import resource
import signal
import socket
import sys
import time

FLOPS_PER_TOKEN, PEAK_TFLOPS = 50e9, 1000


def work(seed, rank, step):
    """The tokens and seconds of a step. Each takes over a second, after which the client always reports."""
    draw = random.Random(f"{seed} {rank} {step}")
    return draw.randrange(4000, 12_000), draw.uniform(1.1, 1.4)


class Model:
    """Fits a line to noisy points. Each step changes every later result."""

    def __init__(self, draw):
        self.draw, self.slope, self.step = draw, 0.0, 0

    def train_to(self, step):
        while self.step < step:
            x = self.draw.gauss(0, 1)
            self.slope -= 0.001 * x * (self.slope * x - self.draw.gauss(3 * x, 1))
            self.step += 1
        return self.slope.hex()


def main(seed, rank, world_size, first_step):
    now = 0.0
    time.monotonic = lambda: now
    import mfud

    # A trainer has every right to both: the shared generator, and the default of SIGPIPE.
    random.seed(seed + rank)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    model = Model(random)
    model.train_to(first_step)
    place = {"run": "r", "rank": rank, "world_size": world_size, "first_step": first_step}
    tracker = mfud.Tracker(**place, flops_per_token=FLOPS_PER_TOKEN, device={"peak_tflops": PEAK_TFLOPS})
    files = resource.getrlimit(resource.RLIMIT_NOFILE)
    for command, number in map(str.split, sys.stdin):
        if command == "train":
            for _ in range(int(number)):
                model.train_to(model.step + 1)
                tokens, seconds = work(seed, rank, model.step)
                tracker.add(tokens=tokens)
                now += seconds
                tracker.step()
            _ = tracker.latest
        elif command == "starve":
            resource.setrlimit(resource.RLIMIT_NOFILE, (0, files[1]) if int(number) else files)
        elif command == "die":
            line = b'{"type":"step","step":99999,"t":99999,"tokens":9999999999}'
            (connection,) = (it for it in gc.get_objects() if isinstance(it, socket.socket) and it.fileno() >= 0)
            connection.send(line[: int(number)])
            os.kill(os.getpid(), signal.SIGKILL)
        print(model.slope.hex(), flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
