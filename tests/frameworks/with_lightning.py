import sys
import time

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins.io import TorchCheckpointIO

from frameworks import parts, plan


class Language(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.network = parts.llama()
        self.losses = []

    def training_step(self, batch):
        loss = self.network(**batch).loss
        self.losses.append(loss.item())
        return loss

    def validation_step(self, batch):
        self.network(**batch)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class SlowDisk(TorchCheckpointIO):
    def save_checkpoint(self, *args, **kwargs):
        time.sleep(plan.SAVE_SECONDS)
        super().save_checkpoint(*args, **kwargs)


def main(folder, resume):
    logger = CSVLogger(folder, version=f"resume-{resume}")
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=plan.RANKS,
        strategy="ddp",
        max_epochs=plan.EPOCHS,
        accumulate_grad_batches=plan.ACCUMULATION,
        log_every_n_steps=2,
        logger=logger,
        callbacks=[ModelCheckpoint(f"{folder}/resume-{resume}", "{epoch}", save_top_k=-1)],
        plugins=[SlowDisk()],
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    module = Language()
    checkpoint = f"{folder}/resume-False/epoch={plan.RESUME_EPOCH - 1}.ckpt" if resume else None
    trainer.fit(module, parts.loader(parts.training_set()), parts.loader(parts.evaluation_set()), ckpt_path=checkpoint)
    parts.write(folder, f"losses-{resume}", module.losses)


if __name__ == "__main__":
    main(sys.argv[1], "--resume" in sys.argv)
