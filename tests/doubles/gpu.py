"""A double of a CUDA stream, in simulated time: the host queues work, and the device runs it in order.

Every tensor is taken to be on it. It has no call that waits, other than the script's own `synchronize`.
"""

import collections
import random

import torch

from mfud import _cuda, _device, _gpu_clock

QUEUE_SECONDS = 0.2  # a host that is further ahead blocks in its next launch


class Gpu:
    def __init__(self, clock, monkeypatch):
        self.clock, self.free_at = clock, 0.0
        self.events_made = self.events_recorded = self.mallocs = 0
        gpu = self

        class Event:
            def __init__(self, enable_timing):
                gpu.events_made += 1

            def record(self, stream):
                gpu.events_recorded += 1
                self.time = max(gpu.free_at, clock.now)

            def query(self):
                return clock.now >= self.time

            def elapsed_time(self, later):
                assert self.query() and later.query()
                return (later.time - self.time) * 1000

        def memory_stats(_):
            return {"num_alloc_retries": 0, "num_device_alloc": gpu.mallocs, "num_device_free": gpu.mallocs}

        monkeypatch.setattr(torch.cuda, "Event", Event)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
        monkeypatch.setattr(torch.cuda, "memory_stats_as_nested_dict", memory_stats)
        monkeypatch.setattr(_cuda, "_pools", collections.defaultdict(_cuda._pools.default_factory))
        monkeypatch.setattr(_cuda, "holds", lambda value: isinstance(value, torch.Tensor))
        monkeypatch.setattr(_cuda, "copy_to_host", torch.clone)
        monkeypatch.setattr(_gpu_clock, "monotonic", lambda: clock.now)
        monkeypatch.setattr(_gpu_clock, "Random", lambda: random.Random(0))
        monkeypatch.setattr(_device, "locate", lambda *_, **__: _device.Device({"name": "h200-sxm"}, 0))
        monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
        monkeypatch.setattr(torch.Tensor, "get_device", lambda _: 0, raising=False)

    def launch(self, host_ms, device_ms):
        """Kernels that take the host so long to queue, and the device so long to run."""
        self.free_at = max(self.free_at, self.clock.now) + device_ms / 1000
        self.clock.now = max(self.clock.now + host_ms / 1000, self.free_at - QUEUE_SECONDS)

    def sleep(self, ms):
        self.clock.now += ms / 1000

    def synchronize(self):
        self.clock.now = max(self.clock.now, self.free_at)
