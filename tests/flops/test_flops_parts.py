"""The example of two models on the same devices, through the real client and daemon."""

import os
import subprocess
import sys

import pytest

from support.process import ROOT


def test_the_encoder_and_the_language_model_add_up(daemon):
    env = {**os.environ, "MFUD_SOCKET": str(daemon.socket), "PYTHONPATH": str(ROOT / "python")}
    subprocess.run([sys.executable, ROOT / "examples/parts.py"], env=env, check=True)
    scrape = daemon.until("mfud_steps_total", 6)

    qwen_weights = 36 * (2 * 2560 * (4096 + 1024) + 3 * 2560 * 9728) + 2560 * 151936
    qwen = 2048 * 2 * qwen_weights + 36 * 4 * 4096 * (2048 * 2049 // 2)
    geometric, heads = 1536 * 256 * 3 * 6, 1536 * (6 * 1536 + 64 + 4096 + 11 + 19 + 2080 + 1478)
    esm3 = 1024 * 2 * (1_358_954_496 + geometric + heads + 2 * 16 * 1536) + 4 * (48 * 1536 + 256 * 3) * 1024**2
    assert scrape.get("mfud_model_flops_total") == 5 * (qwen + esm3)
    seconds = scrape.get("mfud_time_seconds_total", phase="train")
    assert scrape.get("mfud_peak_flops_total") == pytest.approx(2 * 166.75e12 * seconds)
