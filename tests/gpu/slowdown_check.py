"""Plants thirteen slowdowns in a plain loop on an NVIDIA GPU, and checks what `mfud run` calls them.

    python tests/gpu/slowdown_check.py PATH/TO/mfud

It needs PyTorch and transformers, and takes about four minutes. Eleven must be named, and none misnamed.
Without a GPU a tiny model goes through the same steps, which only shows that they run.
"""

import contextlib
import gc
import json
import select
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from frameworks.harness import under_mfud

FIRST_SECONDS, SLOW_SECONDS, HEALTHY_SECONDS, LEAST_NAMED = 25, 7, 7, 11
# With the causes that are right for each. One that costs nothing, or is a pause, must raise no regression.
SLOWDOWNS = {
    "slow loader": {"data_wait"},
    "hidden loader": set(),
    "logging": {"between_steps"},
    "waits in each layer": {"forward"},
    "garbage": {"garbage_collection"},
    "empty cache": {"allocator"},
    "math attention": {"forward", "backward"},
    "unfused optimizer": {"optimizer"},
    "copy to the host": {"between_steps"},
    "checkpointing": {"recomputation"},
    "saving": set(),
    "another process": {"shared_device"},
    "busy core": {"host_contention"},
    "no autocast": {"precision"},
}
NEIGHBOUR = """
import torch
matrix = torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16) if torch.cuda.is_available() else torch.ones(9, 9)
print(flush=True)
while True:
    (matrix @ matrix)[0, 0].item()
"""


def train():
    import torch
    import transformers
    from regressions.planted import neighbours
    from torch.nn.attention import SDPBackend, sdpa_kernel

    has_gpu = torch.cuda.is_available()
    device, width, rows, length = ("cuda", 2048, 4, 2048) if has_gpu else ("cpu", 32, 1, 16)
    sizes = {"hidden_size": width, "intermediate_size": width * 11 // 4, "vocab_size": width * 16}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=5, num_attention_heads=16, use_cache=False)
    with torch.device(device):
        model, large = transformers.LlamaForCausalLM(config), torch.empty(width**2 * 64)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    planted, steps = None, 0

    class Batches(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                time.sleep({"slow loader": 0.11, "hidden loader": 0.015}.get(planted, 0))
                yield torch.randint(width, (rows, length))

    def wait(_, inputs):
        if planted == "waits in each layer":
            inputs[0][0, 0, 0].item()
            time.sleep(0.002)

    for layer in model.model.layers:
        layer.input_layernorm.register_forward_pre_hook(wait)
        layer.mlp.register_forward_pre_hook(wait)
    batches = iter(torch.utils.data.DataLoader(Batches(), batch_size=None, pin_memory=has_gpu))
    between_steps = {
        "logging": lambda loss: (loss.item(), time.sleep(0.025)),
        "garbage": lambda _: gc.collect(),
        "empty cache": lambda _: torch.cuda.empty_cache(),
        "copy to the host": lambda _: large.cpu(),
        "saving": lambda _: steps % 2 or torch.save(model.lm_head.state_dict(), "weights.pt"),
    }

    def set_up(stack):
        if planted == "math attention":
            stack.enter_context(sdpa_kernel(SDPBackend.MATH))
        elif planted == "unfused optimizer":
            optimizer.param_groups[0].update(fused=False, foreach=False)
            stack.callback(optimizer.param_groups[0].update, fused=True)
        elif planted == "checkpointing":
            switch = getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable
            switch()
            stack.callback(getattr(model, switch.__name__.replace("enable", "disable")))
        elif planted == "another process":
            process = stack.enter_context(subprocess.Popen([sys.executable, "-c", NEIGHBOUR], stdout=subprocess.PIPE))
            stack.callback(process.kill)
            while process.poll() is None and not select.select([process.stdout], [], [], 0)[0]:
                step()
        elif planted == "busy core":
            stack.enter_context(neighbours())

    def step():
        nonlocal steps
        ids = next(batches).to(device, non_blocking=True)
        with torch.autocast(device, torch.bfloat16, enabled=planted != "no autocast"):
            loss = model(input_ids=ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        steps += 1
        between_steps.get(planted, id)(loss)

    def run(seconds):
        first, end = steps, time.monotonic() + seconds
        while time.monotonic() < end or steps < first + 12:
            step()

    run(FIRST_SECONDS)
    stretches = {}
    for name in SLOWDOWNS:
        with contextlib.ExitStack() as stack:
            planted, first = name, steps
            set_up(stack)
            run(SLOW_SECONDS)
        planted, stretches[name] = None, (first, steps)
        run(HEALTHY_SECONDS)
    Path("stretches.json").write_text(json.dumps(stretches))


def main(binary):
    with tempfile.TemporaryDirectory() as folder:
        command, env = [sys.executable, Path(__file__).resolve(), "--train"], {"HF_HUB_OFFLINE": "1"}
        outcome = under_mfud(command, Path(folder), env, binary, flags=())
        (run,), stretches = outcome.runs.values(), outcome.read("stretches.json")
    named = misnamed = 0
    for name, right in SLOWDOWNS.items():
        first, last = stretches[name]
        found = [it for it in run["regressions"] if it["step"] <= last and (it["ended_step"] or last) > first + 10]
        causes = {it["cause"] for it in found}
        is_right = (causes <= right and bool(causes)) if right else not causes
        if name == "saving":
            is_right &= "checkpoint" in run["ranks"][0]["seconds"]
        is_wrong = bool(causes - right - {"unknown"})
        named, misnamed = named + (is_right and name != "hidden loader"), misnamed + is_wrong
        said = "; ".join(f"{it['cause']}: {it['summary']}" for it in found) or "no regression"
        print(f"{'ok   ' if is_right else 'WRONG' if is_wrong else 'miss '} {name:<20} {said}")
    print(f"{named} of 13 named, {misnamed} misnamed")
    return named < LEAST_NAMED or misnamed > 0


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(train() if sys.argv[1] == "--train" else main(Path(sys.argv[1]).resolve()))
