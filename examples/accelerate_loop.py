"""A Tracker in an Accelerate loop. Start `mfud serve`, then `accelerate launch examples/accelerate_loop.py`."""

import torch
from accelerate import Accelerator
from transformers import LlamaConfig, LlamaForCausalLM

import mfud

accelerator = Accelerator(gradient_accumulation_steps=4)
config = LlamaConfig(vocab_size=256, hidden_size=32, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2)
model = LlamaForCausalLM(config)
documents = [{"input_ids": ids, "labels": ids} for ids in torch.randint(256, (20, 32))]
model, optimizer, loader = accelerator.prepare(
    model, torch.optim.AdamW(model.parameters()), torch.utils.data.DataLoader(documents, batch_size=2)
)

precision = "fp32" if accelerator.mixed_precision == "no" else accelerator.mixed_precision
with mfud.Tracker(model, precision=precision) as tracker:
    for batch in tracker.iterate(loader):
        with accelerator.accumulate(model):
            tracker.add(batch)
            accelerator.backward(model(**batch).loss)
            optimizer.step()
            optimizer.zero_grad()
        if accelerator.sync_gradients:  # true once per real update, also for the short step that ends an epoch
            tracker.step()
