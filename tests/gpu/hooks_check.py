"""Measures the host's time that `mfud run` adds to a step which is bound by kernel launches on an NVIDIA GPU.

    python tests/gpu/hooks_check.py PATH/TO/mfud

It needs PyTorch and transformers, and takes about three minutes. Only the stretches in which mfud runs are timed, since
whole steps differ between two processes by more than it costs. Without a GPU it measures the same on the CPU.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from time import perf_counter

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from frameworks.harness import under_mfud

WARMUP_STEPS, STEPS, LOG_EVERY, BUDGET = 300, 400, 10, 0.005
STRETCHES = ("loader", "before the call", "after it", "before backward", "after the update")


def train(output):
    import torch
    import transformers

    device, width = ("cuda", 256) if torch.cuda.is_available() else ("cpu", 16)
    sizes = {"hidden_size": width, "intermediate_size": 2 * width, "vocab_size": 2 * width, "num_attention_heads": 4}
    at, results = {}, {}

    def stamp(name):
        return lambda *_: at.__setitem__(name, perf_counter())

    for has_mask in (False, True):
        config = transformers.LlamaConfig(**sizes, num_hidden_layers=4, use_cache=False)
        model, rows = transformers.LlamaForCausalLM(config).to(device), []
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        model.register_forward_pre_hook(stamp("called"))
        model.register_forward_hook(stamp("returned"))
        # mfud's mark of the update comes before any hook, so the stamp goes inside the step itself.
        optimizer._init_group = lambda *args, own=optimizer._init_group: (own(*args), stamp("updating")())[0]
        ids = torch.randint(width, (4, width), device=device)
        batch = {"input_ids": ids, "labels": ids, **({"attention_mask": torch.ones_like(ids)} if has_mask else {})}
        loader = iter(torch.utils.data.DataLoader(range(WARMUP_STEPS + STEPS), batch_size=None))
        for _ in range(WARMUP_STEPS + STEPS):
            began, _, fetched = perf_counter(), next(loader), perf_counter()
            loss, ended = model(**batch).loss, perf_counter()
            loss.register_hook(stamp("differentiating"))
            ready = perf_counter()
            loss.backward()
            optimizer.step()
            done = perf_counter()
            optimizer.zero_grad()
            edges = (began, fetched), (fetched, at["called"]), (at["returned"], ended)
            edges += (ready, at["differentiating"]), (at["updating"], done), (began, done)
            rows.append([end - start for start, end in edges])
        # Each place in a window has a median of its own, so that the step with the report counts.
        places = [rows[WARMUP_STEPS + place :: LOG_EVERY] for place in range(LOG_EVERY)]
        medians = [[statistics.median(column) for column in zip(*place)] for place in places]
        results["with a mask" if has_mask else "without a mask"] = [statistics.mean(each) for each in zip(*medians)]
    Path(output).write_text(json.dumps(results))


def main(binary):
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, Path(__file__).resolve(), "--train"]
        subprocess.run([*command, Path(folder, "plain.json")], check=True)
        outcome = under_mfud([*command, "ours.json"], Path(folder), {"HF_HUB_OFFLINE": "1"}, binary, flags=())
        ours, plain = outcome.read("ours.json"), outcome.read("plain.json")
    shares = []
    for batches, (*stretches, step) in plain.items():
        added = [theirs - own for theirs, own in zip(ours[batches], stretches)]
        shares.append(sum(added) / max(step, 0.02))
        each = ", ".join(f"{name} {seconds * 1e6:.0f} µs" for name, seconds in zip(STRETCHES, added))
        verdict = "ok  " if shares[-1] <= BUDGET else "FAIL"
        print(f"{verdict}  {batches}: {each}; {sum(added) / step:.2%} of a step of {step * 1e3:.1f} ms")
    return max(shares) > BUDGET


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    sys.exit(train(sys.argv[2]) if sys.argv[1] == "--train" else main(Path(sys.argv[1]).resolve()))
