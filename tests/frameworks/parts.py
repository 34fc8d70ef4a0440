"""The model, the data and the record of losses that the scripts share."""

import json
import os
import time
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from frameworks import plan


def rank():
    return int(os.environ.get("RANK") or os.environ.get("LOCAL_RANK") or 0)


def llama(**config):
    torch.manual_seed(0)
    sizes = {"hidden_size": plan.HIDDEN, "intermediate_size": plan.INTERMEDIATE, "vocab_size": plan.VOCABULARY}
    # Dropout makes the losses depend on the random state too.
    shape = {"num_hidden_layers": plan.LAYERS, "num_attention_heads": 2, "attention_dropout": 0.1, "use_cache": False}
    return LlamaForCausalLM(LlamaConfig(**{**sizes, **shape, **config}))


class Documents(torch.utils.data.Dataset):
    def __init__(self, lengths, seconds=0.0):
        self.lengths, self.seconds = lengths, seconds

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        time.sleep(self.seconds)
        return {"input_ids": (torch.arange(self.lengths[index]) * (index + 1)) % (plan.VOCABULARY - 1) + 1}


def training_set():
    return Documents(plan.LENGTHS, plan.SAMPLE_SECONDS if rank() == 0 else 0)


def evaluation_set():
    return Documents([9] * 8, plan.EVAL_SECONDS / 4)  # each of two ranks reads four


def pad(samples):
    ids = torch.nn.utils.rnn.pad_sequence([sample["input_ids"] for sample in samples], batch_first=True)
    return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": ids.masked_fill(ids == 0, -100)}


def loader(dataset, **options):
    return torch.utils.data.DataLoader(dataset, plan.MICRO_BATCH, collate_fn=pad, **options)


def write(folder, name, value):
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{name}-{rank()}.json").write_text(json.dumps(value))
