import sys

import torch
from accelerate import Accelerator

from frameworks import parts, plan


def main(folder, resume):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=plan.ACCUMULATION)
    model = parts.llama()
    model, optimizer, training, evaluation = accelerator.prepare(
        model,
        torch.optim.AdamW(model.parameters()),
        parts.loader(parts.training_set()),
        parts.loader(parts.evaluation_set()),
    )
    if resume:
        accelerator.load_state(f"{folder}/{plan.RESUME_EPOCH}")
    losses = []
    for epoch in range(plan.RESUME_EPOCH if resume else 0, plan.EPOCHS):
        model.train()
        for batch in training:
            with accelerator.accumulate(model):
                loss = model(**batch).loss
                accelerator.backward(loss)
                optimizer.step()
                optimizer.zero_grad()
            losses.append(loss.item())
        model.eval()
        with torch.no_grad():
            for batch in evaluation:
                model(**batch)
        accelerator.save_state(f"{folder}/{epoch + 1}")
    accelerator.wait_for_everyone()
    parts.write(folder, f"losses-{resume}", losses)


if __name__ == "__main__":
    main(sys.argv[1], "--resume" in sys.argv)
