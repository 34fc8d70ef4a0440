"""The example under torchrun, beside the real daemon, scraped by a real Prometheus."""

import json
import types

import pytest
from training import llama
from training.wire import torchrun

from support.daemon import Daemon
from support.process import eventually
from support.prometheus import prometheus

pytestmark = pytest.mark.torch


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    daemon = Daemon("--linger", "1h").start()
    try:
        with prometheus(folder, [daemon]) as server:
            done = torchrun(2, llama.PATH, *llama.FLAGS, "--output", folder, MFUD_SOCKET=daemon.socket)
            eventually(lambda: server.value('sum(mfud_rank_state{run="train_llama",state="finished"})') == 2, 60)
            records = [json.loads((folder / f"rank{rank}.json").read_text()) for rank in range(2)]
            yield types.SimpleNamespace(value=server.value, done=done, records=records, folder=folder)
    finally:
        daemon.close()


def test_tokens_and_steps_equal_an_independent_count(job):
    assert job.value("sum(mfud_tokens_total)") == sum(map(len, llama.example_documents()))
    assert job.value("sum(mfud_steps_total)") == 2 * llama.STEPS


def test_full_attention_flops_equal_pytorchs_count(job):
    flops = job.value("mfud_mfu_full_attention_ratio") * job.value("sum(mfud_peak_flops_total)")
    assert flops == pytest.approx(llama.counted_flops(llama.example_documents(from_step=1)), rel=1e-9)


@pytest.mark.heavy
@pytest.mark.parametrize("rank", [0, 1])
def test_seconds_agree_with_the_scripts_stopwatch_and_pauses_are_pauses(job, rank):
    def seconds(phases):
        return job.value(f'sum(mfud_time_seconds_total{{rank="{rank}",phase=~"{phases}"}})')

    assert seconds("train|warmup") == pytest.approx(job.records[rank]["training_seconds"], rel=0.02)
    assert seconds(".+") == pytest.approx(
        job.records[rank]["training_seconds"] + job.records[rank]["paused_seconds"], rel=0.02
    )
    assert seconds("eval") > 0 and seconds("checkpoint") > 0
    assert seconds("eval|checkpoint") <= job.records[rank]["paused_seconds"]
    for part in ("forward", "data_wait"):
        assert 0 < job.value(f'mfud_{part}_seconds_total{{rank="{rank}"}}') < seconds("train|warmup")


def test_it_shows_an_mfu_against_a_peak_that_it_says_it_measured(job):
    assert "against a measured peak" in job.done.stdout
    assert "mfud:" not in job.done.stderr
    assert job.value("mfud_mfu_ratio") == pytest.approx(
        job.value("sum(mfud_model_flops_total) / sum(mfud_peak_flops_total)")
    )
    assert job.value('mfud_run_info{model_type="llama",precision="fp32"}') == 1
    assert job.value("sum(mfud_assumption)") in (None, 0)
    assert (job.folder / "checkpoint.pt").exists()
