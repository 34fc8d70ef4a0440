import sys
import time

from transformers import Trainer, TrainingArguments

from frameworks import parts, plan


class SlowlySaving(Trainer):
    def _save_rng_state(self, *args, **kwargs):
        time.sleep(plan.SAVE_SECONDS)
        super()._save_rng_state(*args, **kwargs)


def make(folder, model, callbacks=None, **changes):
    settings = {
        "output_dir": folder,
        "use_cpu": True,
        "per_device_train_batch_size": plan.MICRO_BATCH,
        "gradient_accumulation_steps": plan.ACCUMULATION,
        "num_train_epochs": plan.EPOCHS,
        "logging_steps": 2,
        "eval_strategy": "epoch",
        "save_steps": plan.STEPS_PER_EPOCH,
        "disable_tqdm": True,
        "report_to": [],
    }
    data = {"train_dataset": parts.training_set(), "eval_dataset": parts.evaluation_set(), "data_collator": parts.pad}
    return SlowlySaving(model, TrainingArguments(**{**settings, **changes}), callbacks=callbacks, **data)


def main(folder, resume):
    trainer = make(folder, parts.llama(), gradient_checkpointing=True)
    trainer.train(f"{folder}/checkpoint-{plan.RESUME_EPOCH * plan.STEPS_PER_EPOCH}" if resume else None)
    rows = [row for row in trainer.state.log_history if "loss" in row]
    parts.write(folder, f"losses-{resume}", [row["loss"] for row in rows])
    parts.write(folder, f"log-{resume}", rows)


if __name__ == "__main__":
    main(sys.argv[1], "--resume" in sys.argv)
