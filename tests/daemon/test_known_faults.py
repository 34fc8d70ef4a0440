"""Mistakes that other MFU tools have shipped, each with the right answer. The report of each is named in its test.

In the base case a device peaks at 1,000 TFLOP/s, a token costs 50 GFLOP, and a device does 8,000 tokens a second: 40%.
"""

import pytest
from pytest import approx

from support.process import eventually

H100 = "NVIDIA H100 80GB HBM3"


def job(daemon, hellos, tokens_of):
    """Ten steps of a second on each rank, and the scrape after them."""
    ranks = [daemon.rank(rank=i, world_size=len(hellos), warmup_steps=0, **hello) for i, hello in enumerate(hellos)]
    eventually(lambda: len(daemon.scrape().all("mfud_rank_info")) == len(ranks))
    for i, rank in enumerate(ranks):
        rank.steady([0, 10], tokens_of(i))
    return daemon.until("mfud_step", 10)


def window(daemon, seconds=10, hello=None, **totals):
    rank = daemon.rank(warmup_steps=0, **(hello or {}))
    rank.report(0, 0)
    rank.report(10, seconds, **totals)
    return daemon.until("mfud_step", 10)


@pytest.mark.parametrize("accumulation", [1, 4, 8])
def test_accumulation_changes_nothing_at_the_same_token_rate(daemon, accumulation):
    """bionemo-recipes#1548, pytorch-lightning#19461: 4 does not divide the logging interval."""
    rank = daemon.rank(replies=True)
    rank.steady(range(21), tokens_per_step=2000 * accumulation, seconds_per_step=0.25 * accumulation)
    assert [(reply["step"], reply["mfu"]) for reply in (rank.reply(), rank.reply())] == [
        (10, approx(0.4)),
        (20, approx(0.4)),
    ]


def test_a_slowdown_is_not_hidden_in_the_average_and_shows_only_when_its_window_closes(daemon):
    """eullm#448, bionemo-recipes#1548"""
    rank = daemon.rank()
    rank.steady([0, 1, 10_000])
    for done in range(1, 10):
        rank.report(10_000 + done, 10_000 + 2 * done, 8000 * (10_000 + done))
    scrape = daemon.until("mfud_steps_total", 10_009)
    assert (scrape.get("mfud_step"), scrape.get("mfud_mfu_ratio")) == (10_000, approx(0.4))
    rank.report(10_010, 10_020, 8000 * 10_010)
    assert daemon.until("mfud_step", 10_010).get("mfud_mfu_ratio") == approx(0.2)


LAYOUTS = [(1, 1, 1), (4, 1, 1), (1, 2, 1), (1, 1, 2), (2, 2, 2), (1, 4, 2), (8, 1, 1)]


@pytest.mark.parametrize(("tp", "pp", "cp"), LAYOUTS)
@pytest.mark.parametrize("scope", ["replica", "shard", "job"])
@pytest.mark.parametrize("silent_stages", [False, True])
def test_every_split_of_eight_devices_gives_the_same_mfu(daemon, tp, pp, cp, scope, silent_stages):
    """trl#7100, torchtitan#2983, lmms-engine#158, Megatron-Bridge#4750 and #4511, OLMo-core#680, blog#1649"""
    replicas = 8 // (tp * pp * cp)
    reported = {"job": 64_000, "replica": 64_000 // replicas, "shard": 64_000 // replicas // cp}[scope]
    stage = [rank % pp for rank in range(8)]
    hellos = [{"parallel": {"tp": tp, "pp": pp, "cp": cp, "ep": 2, "stage": s}, "token_scope": scope} for s in stage]
    scrape = job(daemon, hellos, lambda rank: 0 if silent_stages and stage[rank] else reported)
    assert scrape.get("mfud_mfu_ratio") == approx(0.4)
    assert scrape.get("mfud_tokens_per_second_per_device") == approx(8000)
    assert scrape.sum("mfud_model_flops_total") / scrape.sum("mfud_peak_flops_total") == approx(0.4)
    assert scrape.sum("mfud_tokens_total") == approx(640_000 / (pp if silent_stages else 1))


@pytest.mark.parametrize(
    ("scope", "tp", "tokens"), [("replica", 2, 32_000), ("replica", 8, 64_000), ("job", 1, 64_000)]
)
def test_a_rank_may_drive_several_devices(daemon, scope, tp, tokens):
    hello = {"parallel": {"tp": tp}, "token_scope": scope, "device": {"peak_tflops": 1000, "count": 4}}
    assert job(daemon, [hello] * 2, lambda _: tokens).get("mfud_mfu_ratio") == approx(0.4)


def test_ranks_with_unequal_batches_need_no_collective(daemon):
    """transformers#28791"""
    scrape = job(daemon, [{}, {}], lambda rank: (7000, 9000)[rank])
    assert (scrape.get("mfud_mfu_ratio"), scrape.sum("mfud_tokens_total")) == (approx(0.4), 160_000)


def test_padding_is_not_trained_on(daemon):
    """transformers#29889"""
    scrape = window(daemon, tokens=50_000, slots=80_000)
    assert (scrape.get("mfud_mfu_ratio"), scrape.get("mfud_hfu_ratio")) == approx((0.25, 0.4))
    assert not scrape.all("mfud_assumption")


def test_a_pack_is_not_one_document(daemon):
    """Megatron-Bridge#3839: Llama 3.1 8B has 32 layers of width 4,096, and 7,504,658,432 weights in products."""
    hello = {"model": "llama-3.1-8b", "flops_per_token": None, "seq_len": 8192}
    scrape = window(daemon, hello=hello, tokens=8192, length_squares=4 * 2048**2)
    attention = scrape.get("mfud_mfu_full_attention_ratio") * 1e16 - 6 * 7_504_658_432 * 8192
    assert attention == approx(12 * 32 * 4096 * 16_777_216)


def test_the_configured_length_does_not_stand_in_for_the_tokens(daemon):
    """Megatron-Bridge#3529"""
    assert window(daemon, hello={"seq_len": 8000}, tokens=20_000).get("mfud_mfu_ratio") == approx(0.1)


def test_fp8_is_set_against_both_peaks(daemon):
    """torchtitan#560"""
    scrape = window(daemon, hello={"precision": "fp8", "device": {"name": "NVIDIA B200"}}, tokens=270_000)
    assert (scrape.get("mfud_mfu_ratio"), scrape.get("mfud_mfu_bf16_ratio")) == approx((0.3, 0.6))
    assert scrape.get("mfud_run_info", precision="fp8") == 1


@pytest.mark.parametrize("name", ["cpu", "NVIDIA H100", "NVIDIA RTX A1000", f"{H100} MIG 3g.40gb"])
def test_an_unknown_device_gets_no_peak(daemon, name):
    """OLMo-core#817, nanoGPT#464"""
    scrape = window(daemon, hello={"device": {"name": name}}, tokens=80_000)
    assert not scrape.all("mfud_mfu_ratio") + scrape.all("mfud_peak_flops_total")
    assert scrape.get("mfud_flops_per_second_per_device") == approx(400e12)
    assert scrape.get("mfud_mfu_unavailable", reason="unknown_device") == 1


def test_each_rank_has_the_peak_of_its_own_device(daemon):
    """torchtitan#4800"""
    hellos = [{"device": {"name": name}} for name in ("NVIDIA H100 NVL", "NVIDIA A100-SXM4-80GB")]
    assert job(daemon, hellos, lambda _: 3120).get("mfud_rank_mfu_ratio", rank=1) == approx(0.5)


def test_the_peak_is_the_dense_one(daemon):
    """fms-fsdp#89, Megatron-LM#1565"""
    scrape = window(daemon, hello={"device": {"name": H100}}, tokens=80_000)
    assert scrape.get("mfud_mfu_ratio") == approx(0.404, abs=0.0005)


def test_an_unpublished_precision_gets_no_peak_unless_one_is_given(serve):
    """accelerator-microbenchmarks#115"""
    hello = {"precision": "fp4", "device": {"name": H100}}
    scrape = window(serve(), hello=hello, tokens=80_000)
    assert (scrape.get("mfud_mfu_ratio"), scrape.get("mfud_mfu_unavailable", reason="unknown_precision")) == (None, 1)
    assert window(serve("--peak-tflops", 4000), hello=hello, tokens=80_000).get("mfud_mfu_ratio") == approx(0.1)


def test_an_impossible_value_is_marked_and_not_clamped(daemon):
    """nsys-ai#589"""
    daemon.rank(log_every=1).steady(range(41), tokens_per_step=22_000)
    scrape = daemon.until("mfud_step", 40)
    assert (scrape.get("mfud_mfu_ratio"), scrape.get("mfud_mfu_implausible")) == (approx(1.1), 1)
    assert scrape.get("mfud_mfu_baseline_ratio") is None


def test_validation_lowers_goodput_and_not_mfu(daemon):
    """nanopath#12"""
    scrape = window(daemon, seconds=40, tokens=80_000, paused={"eval": 30})
    assert (scrape.get("mfud_mfu_ratio"), scrape.get("mfud_goodput_ratio")) == approx((0.4, 0.25))
    assert scrape.get("mfud_breakdown_ratio", share="model") == approx(0.1)


def test_slow_logging_is_training_time(daemon):
    """metaseq#327"""
    rank = daemon.rank()
    rank.steady([0, 1])
    for step in range(2, 11):
        rank.report(step - 1, 1.25 * (step - 1))  # after 0.25 s of logging
        rank.report(step, 1.25 * step - 0.25, 8000 * step)
    assert daemon.until("mfud_step", 10).get("mfud_mfu_ratio") == approx(0.32)


def test_the_series_of_an_ended_job_go(serve):
    """dcgm-exporter#140"""
    daemon = serve("--linger", "3s")
    rank = daemon.rank()
    rank.steady([0, 1, 10])
    rank.bye()
    assert daemon.until("mfud_rank_state", 1, state="finished").get("mfud_mfu_ratio") == approx(0.4)
    eventually(lambda: 'run="r"' not in daemon.get("/metrics"))
    daemon.rank(first_step=10)
    assert daemon.until("mfud_tokens_total").get("mfud_tokens_total") == 80_000


def test_a_hung_job_shows_no_mfu(serve):
    daemon = serve("--stall-after", "1s")
    daemon.rank().steady([0, 1, 10])
    scrape = daemon.until("mfud_rank_state", 1, state="stalled")
    assert not [sample for sample in scrape.samples if "mfu_ratio" in sample.name or "per_device" in sample.name]
    assert scrape.get("mfud_mfu_unavailable", reason="stalled") == 1


def test_a_rewind_loses_no_window_and_no_counter_falls(daemon):
    """wandb#4482"""
    rank = daemon.rank(warmup_steps=0)
    rank.steady(range(0, 151, 10))
    rank.close()
    daemon.until("mfud_rank_state", 1, state="lost")
    rank = daemon.rank(first_step=100, warmup_steps=0, replies=True)
    for done in range(0, 41, 10):
        rank.report(100 + done, done, 8000 * done)
    assert [rank.reply()["step"] for _ in range(4)] == [110, 120, 130, 140]
    scrape = daemon.scrape()
    assert (scrape.get("mfud_steps_total"), scrape.get("mfud_redone_steps_total")) == (190, 40)
    assert scrape.get("mfud_model_flops_total") == approx(190 * 8000 * 50e9)


def test_a_restarted_daemon_does_not_count_the_ranks_lifetime(daemon):
    daemon.rank(attempt="a").steady([0, 1, 1000])
    daemon.until("mfud_step", 1000)
    daemon.kill()
    daemon.start().rank(attempt="a").steady([1010, 1020])
    scrape = daemon.until("mfud_step", 1020)
    assert (scrape.get("mfud_tokens_total"), scrape.get("mfud_mfu_ratio")) == (80_000, approx(0.4))
