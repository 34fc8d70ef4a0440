"""Checks `mfud run` on a machine with an NVIDIA GPU, in one training process.

    python tests/gpu/run_check.py PATH/TO/mfud

It needs PyTorch, transformers and Lightning. Trainer is checked where Accelerate is installed too. Without a GPU the
same steps run on the CPU, and the checks of the device fail.
"""

import importlib.util
import os
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from frameworks import plan
from frameworks.harness import under_mfud

HAS_TRAINER = importlib.util.find_spec("accelerate") is not None
# These run on the CPU, to try this machine's version of torch.compile.
COMPILED = ["compiled_wrapper", "compiled_in_place", "compiled_with_a_graph_break", "compiled_function_declared"]


def train():
    import lightning
    import torch
    from frameworks import parts, with_lightning
    from frameworks.traps import Tiny, compiled

    for name in COMPILED:
        os.environ["MFUD_RUN"] = name
        print(f"{name}: {getattr(compiled, name)()} graphs")
    del os.environ["MFUD_DECLARE"]
    device = "cuda" if torch.cuda.is_available() else "cpu"

    class Masked(Tiny):
        def forward(self, input_ids, attention_mask, labels):
            return super().forward(input_ids % 32)

    def loop(name, model, autocast=True, forbid_waits=False):
        os.environ["MFUD_RUN"] = name
        optimizer = torch.optim.SGD(model.to(device).parameters(), lr=0.01)
        batches = [
            {key: value.to(device) for key, value in each.items()} for each in parts.loader(parts.training_set())
        ]
        for number, batch in enumerate(batches, 1):
            with torch.autocast(device, torch.bfloat16, enabled=autocast):
                output = model(**batch)
            getattr(output, "loss", output).backward()
            if number % plan.ACCUMULATION == 0:
                optimizer.step()
                if forbid_waits and device == "cuda":
                    torch.cuda.set_sync_debug_mode("error")  # mfud would turn that error into a warning
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")

    loop("plain", parts.llama())
    loop("without-waits", Masked(), forbid_waits=True)
    loop("compiled", torch.compile(Masked(), backend="aot_eager", fullgraph=True, dynamic=True))
    torch.set_float32_matmul_precision("high")
    loop("tf32", parts.llama(), autocast=False)

    os.environ["MFUD_RUN"] = "lightning"
    settings = {"devices": 1, "max_epochs": 1, "precision": "bf16-mixed", "enable_progress_bar": False}
    trainer = lightning.Trainer(**settings, accumulate_grad_batches=plan.ACCUMULATION, logger=False)
    trainer.fit(with_lightning.Language(), parts.loader(parts.training_set()), parts.loader(parts.evaluation_set()))

    if HAS_TRAINER:
        from frameworks import with_trainer

        os.environ["MFUD_RUN"] = "trainer"
        with_trainer.make("trainer", parts.llama(), num_train_epochs=1, use_cpu=device == "cpu", bf16=True).train()


def checks(outcome):
    """What was looked at, what was found, and what it should be."""
    yield "warnings", [line for line in outcome.output.splitlines() if "mfud: " in line], []
    for name in COMPILED:
        yield f"{name}: tokens", outcome.runs[name]["total"]["tokens"], 4 * 2 * 24
        yield f"{name}: compiled once", f"{name}: {2 if 'break' in name else 1} graphs" in outcome.output, True
    for name in ("plain", "without-waits", "compiled", "tf32", "lightning", *["trainer"] * HAS_TRAINER):
        run = outcome.runs[name]
        (rank,) = run["ranks"]
        yield f"{name}: steps and real tokens", (rank["steps"], rank["tokens"]), (5, sum(plan.LENGTHS))
        yield f"{name}: precision", run["precision"], "tf32" if name == "tf32" else "bf16"
        yield f"{name}: on {run['device_name']}", run["peak_flops_per_device"] is not None, True
        yield f"{name}: forward {rank['forward_seconds']} s", bool(rank["forward_seconds"]), True
        if name not in ("without-waits", "compiled"):
            yield f"{name}: MFU {run['total']['mfu']}", bool(run["total"]["mfu"]) and not run["assumptions"], True
        if name in ("lightning", "trainer"):
            yield f"{name}: pauses", {"eval", "checkpoint"} <= rank["seconds"].keys(), True


def main(binary):
    env = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    with tempfile.TemporaryDirectory() as folder:
        outcome = under_mfud([sys.executable, Path(__file__).resolve(), "--train"], Path(folder), env, binary, flags=())
    results = list(checks(outcome))
    for what, found, expected in results:
        print(f"ok    {what}" if found == expected else f"FAIL  {what}: {found}, not {expected}")
    if not HAS_TRAINER:
        print("Trainer was NOT checked: Accelerate is not installed.")
    return any(found != expected for _, found, expected in results)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    sys.exit(train() if sys.argv[1] == "--train" else main(Path(sys.argv[1]).resolve()))
