import os
import sys

import torch
from torch import distributed

from frameworks import parts, plan


def main(folder, resume):
    if not distributed.is_initialized():
        distributed.init_process_group("gloo")
    os.makedirs(folder, exist_ok=True)
    model = torch.nn.parallel.DistributedDataParallel(parts.llama())
    optimizer = torch.optim.AdamW(model.parameters())
    if resume:
        saved = torch.load(f"{folder}/{plan.RESUME_EPOCH}-{parts.rank()}.pt")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
    training, evaluation = (
        parts.loader(dataset, sampler=torch.utils.data.DistributedSampler(dataset), num_workers=workers)
        for dataset, workers in ((parts.training_set(), 0), (parts.evaluation_set(), 1))
    )
    losses = []
    for epoch in range(plan.RESUME_EPOCH if resume else 0, plan.EPOCHS):
        model.train()
        for number, batch in enumerate(training, 1):
            loss = model(batch["input_ids"], batch["attention_mask"], labels=batch["labels"]).loss
            loss.backward()
            losses.append(loss.item())
            if number % plan.ACCUMULATION == 0 or number == len(training):
                optimizer.step()
                optimizer.zero_grad()
        model.eval()
        with torch.no_grad():
            for batch in evaluation:
                model(**batch)
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, f"{folder}/{epoch + 1}-{parts.rank()}.pt")
    distributed.barrier()
    parts.write(folder, f"losses-{resume}", losses)


if __name__ == "__main__":
    main(sys.argv[1], "--resume" in sys.argv)
