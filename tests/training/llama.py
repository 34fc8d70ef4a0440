"""The example as a module, and counts of its work that owe nothing to mfud."""

import importlib.util

from torch.utils.flop_counter import FlopCounterMode
from transformers import LlamaConfig, LlamaForCausalLM

from support.process import ROOT

PATH = ROOT / "examples/train_llama.py"
_spec = importlib.util.spec_from_file_location("train_llama", PATH)
example = importlib.util.module_from_spec(_spec)
_spec.loader.exec_module(example)

# One window, which holds every step but the first, and a pause in its middle.
STEPS, GRAD_ACCUM = 8, 4
FLAGS = [f"--steps={STEPS}", f"--grad-accum={GRAD_ACCUM}", f"--log-every={STEPS}", "--eval-every=5"]


def documents(batches):
    return [ids[mask == 1] for batch in batches for ids, mask in zip(batch["input_ids"], batch["attention_mask"])]


def example_documents(from_step=0):
    """What both ranks of the example train on."""
    batches = (list(example.batches(STEPS * GRAD_ACCUM, seed=rank))[from_step * GRAD_ACCUM :] for rank in range(2))
    return [document for own in batches for document in documents(own)]


def counted_flops(documents):
    """PyTorch's count, with eager attention, for each document without its padding."""
    model = LlamaForCausalLM(LlamaConfig(**example.SHAPE, **example.HEADS, attn_implementation="eager"))
    by_length = {}
    for ids in {len(ids): ids for ids in documents}.values():
        with FlopCounterMode(display=False) as counter:
            model(ids[None], labels=ids[None]).loss.backward()
        by_length[len(ids)] = counter.get_total_flops()
    return sum(by_length[len(ids)] for ids in documents)
