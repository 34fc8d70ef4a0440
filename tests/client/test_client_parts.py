"""The parts, saves and host counters that a Tracker reports of real PyTorch training, on a clock of the test's."""

import gc
import threading

import pytest
import torch
import torch.distributed.checkpoint
import transformers
from safetensors.torch import save_file
from torch import save
from torch.utils.checkpoint import checkpoint
from training.wire import python

from mfud import _host

pytest_plugins = ["training.fixtures"]
pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("said")]
PARTS = ("data_wait", "forward", "backward", "optimizer", "generation", "between_steps")


class Loop:
    """Each piece of it takes a power of ten seconds, so a sum shows which pieces it holds."""

    def __init__(self, clock):
        self.clock, self.weight = clock, torch.ones(1, requires_grad=True)
        self.weight.register_hook(lambda _: self.take(100))
        self.optimizer = torch.optim.SGD([self.weight], lr=0)
        self.optimizer.register_step_pre_hook(lambda *_: self.take(1000))

    def take(self, seconds):
        self.clock.now += seconds

    def batches(self, count):
        for _ in range(count):
            self.take(1)
            yield torch.ones(1)

    def loss(self):
        self.take(10)
        return self.weight.sum()


@pytest.fixture
def loop(clock):
    return Loop(clock)


def parts(recorder):
    return {name: total for name, total in recorder.messages()[-2].items() if name in PARTS}


@pytest.mark.parametrize("marks_forward", [True, False])
def test_backward_and_optimizer_are_seen_with_no_call_of_the_tracker(recorder, loop, marks_forward):
    with recorder.tracker(device="cpu") as tracker:
        for number, _ in enumerate(tracker.iterate(loop.batches(6)), 1):
            with tracker.forward() if marks_forward else torch.enable_grad():
                loss = loop.loss()
            loss.backward()
            if number % 2 == 0:
                loop.optimizer.step()
                loop.take(10_000)
                tracker.step()
    assert parts(recorder) == {
        "data_wait": 6,
        "forward": 60,
        "backward": 600,
        "optimizer": 3000,
        "between_steps": 30_000,
    }


def test_time_that_may_hold_a_hidden_pass_is_not_called_between_steps(recorder, loop):
    with recorder.tracker(device="cpu") as tracker:
        loop.take(500)
        loop.loss().backward()
        loop.optimizer.step()
        tracker.step()
    assert parts(recorder) == {"backward": 100, "optimizer": 1000}
    with recorder.tracker(device="cpu") as tracker:
        for _ in tracker.iterate(loop.batches(2)):
            loop.take(500)  # as a CUDA graph's replay
            tracker.step()
    assert parts(recorder) == {"data_wait": 2}


def test_passes_inside_the_optimizers_closure_are_not_the_optimizers(recorder, loop):
    def closure():
        with tracker.forward():
            loss = loop.loss()
        loss.backward()

    with recorder.tracker(device="cpu") as tracker:
        torch.optim.SGD([loop.weight], lr=0).step(closure)
        tracker.step()
    assert parts(recorder) == {"forward": 10, "backward": 100, "optimizer": 0, "between_steps": 0}


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=32))


def test_generation_is_a_part_of_its_own(recorder, loop):
    model = llama()
    model.register_forward_hook(lambda *_: loop.take(0.25))
    with recorder.tracker(device="cpu") as tracker:
        model.generate(torch.ones(1, 2, dtype=torch.long), min_new_tokens=4, max_new_tokens=4)
        with tracker.generation():
            loop.take(2)
        tracker.step()
    assert parts(recorder) == {"generation": 3}


@pytest.mark.parametrize("reentrant", [True, False])
def test_steps_that_recompute_are_counted(recorder, loop, reentrant):
    with recorder.tracker(device="cpu") as tracker:
        for step in range(5):
            (checkpoint(torch.sin, loop.weight, use_reentrant=reentrant) if step > 2 else loop.weight.sin()).backward()
            tracker.step()
    assert recorder.messages()[-2]["recomputed_steps"] == 2


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize(
    "how",
    [
        lambda model, folder: save(model.state_dict(), folder / "weights"),
        lambda model, folder: save_file(model.state_dict(), folder / "weights"),
        lambda model, folder: model.save_pretrained(folder),
        lambda model, folder: torch.distributed.checkpoint.save(model.state_dict(), checkpoint_id=folder),
    ],
    ids=["torch", "safetensors", "save_pretrained", "distributed"],
)
def test_saving_is_the_pause_checkpoint_unless_another_thread_does_it(recorder, loop, tmp_path, how):
    model = llama()
    with recorder.tracker(device="cpu") as tracker:
        saver = threading.Thread(target=how, args=(model, tmp_path))
        saver.start()
        saver.join()
        assert any(tmp_path.iterdir())
        tracker.step()
        (tmp_path / "again").mkdir()
        how(model, tmp_path / "again")
    reports = recorder.messages()[1:-1]
    assert {(it["step"], it["pause"]) for it in reports if "pause" in it} == {(1, "checkpoint")}
    assert "pause" not in reports[-1]


def test_a_closed_tracker_leaves_pytorch_and_the_collector_as_they_were(recorder, loop):
    def hooked():
        owners = torch.autograd, torch.serialization, torch.optim.Optimizer, torch.utils.data.DataLoader
        return [dict(vars(owner)) for owner in owners], list(gc.callbacks)

    before = hooked()
    with recorder.tracker():
        assert hooked() != before
    assert hooked() == before


def test_a_signal_during_a_collection_still_reaches_the_script(recorder):
    script = """
import gc, signal, mfud
tracker, heap = mfud.Tracker(device="cpu"), [[] for _ in range(2_000_000)]
signal.signal(signal.SIGALRM, signal.default_int_handler)
try:
    signal.setitimer(signal.ITIMER_REAL, 0.002)
    gc.collect()
    print("swallowed")
except KeyboardInterrupt:
    print("raised")
tracker.step()
"""
    assert python(script, MFUD_SOCKET=recorder.path).stdout == "raised\n"
    last = recorder.messages()[-2]
    assert 0 < last["garbage_collection"] < last["t"]


@pytest.mark.parametrize(
    ("listed", "folder", "quota", "stat"),
    [
        ("0::/job/step", "job", ("cpu.max", "50000 100000"), "nr_throttled 7\nthrottled_usec {}000000\n"),
        ("2:cpu,cpuacct:/pod/on/host\n0::/", "cpu", ("cpu.cfs_quota_us", "50000"), "throttled_time {}000000000\n"),
    ],
    ids=["version 2, limited above", "version 1, in a container"],
)
def test_throttling_is_read_from_the_cgroup_with_the_quota(
    recorder, tmp_path, monkeypatch, listed, folder, quota, stat
):
    """The files are fixtures in the kernel's format."""
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/step/cpu.max").write_text("max 100000\n")
    (tmp_path / folder).mkdir(exist_ok=True)
    (tmp_path / folder / quota[0]).write_text(quota[1])
    (tmp_path / folder / "cpu.stat").write_text(stat.format(5))
    (tmp_path / "listed").write_text(listed)
    monkeypatch.setattr(_host, "_CGROUPS", tmp_path)
    monkeypatch.setattr(_host, "_OWN_CGROUPS", tmp_path / "listed")
    with recorder.tracker(device="cpu") as tracker:
        (tmp_path / folder / "cpu.stat").write_text(stat.format(8))
        tracker.step()
    assert recorder.messages()[-2]["cpu_throttled"] == 3
