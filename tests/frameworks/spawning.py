"""Ranks that the script starts itself: by Lightning's spawning strategy, and by a fork."""

import multiprocessing
import os

import lightning
import torch

from frameworks import parts, plan, with_lightning


def plain_loop():
    model = parts.llama()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for batch in parts.loader(parts.training_set()):
        model(**batch).loss.backward()
        optimizer.step()


if __name__ == "__main__":
    os.environ["MFUD_RUN"] = "forked"
    child = multiprocessing.get_context("fork").Process(target=plain_loop)
    child.start()
    child.join()

    os.environ["MFUD_RUN"] = "spawned"
    settings = {"accelerator": "cpu", "devices": plan.RANKS, "strategy": "ddp_spawn", "max_epochs": 1}
    trainer = lightning.Trainer(**settings, accumulate_grad_batches=plan.ACCUMULATION, logger=False)
    trainer.fit(with_lightning.Language(), parts.loader(parts.training_set()))
