"""Two models on the same devices: a frozen ESM3 encoder feeds Qwen3-4B, in forward mode, on Trainium2 cores.

    mfud run -- python examples/parts.py

The work is simulated by a sleep, so this runs anywhere. What it declares and counts is what a real loop would.
"""

import time

import mfud

PROTEIN_RESIDUES, TEXT_TOKENS = 1024, 2048
MICRO_BATCH_SIZE = 1
STEPS, STEP_SECONDS = 6, 0.25


def main() -> None:
    tracker = mfud.Tracker(
        "qwen3-4b",
        run="simulated-esm3-qwen3",
        seq_len=TEXT_TOKENS,
        mode="forward",
        parts={"encoder": {"model": "esm3-small", "seq_len": PROTEIN_RESIDUES, "mode": "forward"}},
        # A Neuron device is a logical core; this rank has two.
        device={"name": "trn2-lnc2", "count": 2},
        log_every=3,
    )
    for _ in range(STEPS):
        time.sleep(STEP_SECONDS)
        # Each model counts its own tokens. The projected residues are among the language model's.
        tracker.add(tokens=MICRO_BATCH_SIZE * PROTEIN_RESIDUES, part="encoder")
        tracker.add(tokens=MICRO_BATCH_SIZE * TEXT_TOKENS)
        tracker.step()
    tracker.close()


if __name__ == "__main__":
    main()
