"""Trainer, Lightning and Accelerate."""

import os
import pickle
import runpy

import torch

from frameworks import parts, with_lightning, with_trainer
from frameworks.traps import EXAMPLES, IDS, STEPS, Graphs, Tiny, llama_with_lora, trap


def one_epoch_of_trainer(model, callbacks=None, **changes):
    """One rank has the whole of plan.LENGTHS: five steps."""
    trainer = with_trainer.make("trainer", model, callbacks, num_train_epochs=1, save_strategy="no", **changes)
    trainer.train()
    return trainer


@trap
def trainer_callback():
    from transformers import TrainerCallback

    from mfud.huggingface import MfudCallback

    class Reporter(TrainerCallback):
        """Comes first, as those of W&B and TensorBoard do. It waits for each window, so that none is left to chance."""

        def on_log(self, args, state, control, logs, **kwargs):
            logged.append(dict(logs))
            while "loss" in logs and (callback.tracker.latest or {}).get("step") != state.global_step:
                pass

    logged, callback = [], MfudCallback(run="named_by_the_callback")
    one_epoch_of_trainer(llama_with_lora(), [Reporter(), callback], bf16=True, eval_on_start=True)
    return logged


@trap
def trainer_with_own_tracker():
    import mfud

    with mfud.Tracker() as tracker:
        one_epoch_of_trainer(parts.llama())
        tracker.add(tokens=1000)
        tracker.step()


@trap
def trainer_compiled():
    class Supervised(Tiny):
        def forward(self, input_ids, attention_mask, labels):
            return {"loss": super().forward(input_ids % 32)}

    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    os.environ.update(ACCELERATE_DYNAMO_USE_FULLGRAPH="1", ACCELERATE_DYNAMO_USE_DYNAMIC="1")
    one_epoch_of_trainer(Supervised(), torch_compile=True, torch_compile_backend="eager", eval_strategy="no")
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@trap
def accelerate_recipe():
    runpy.run_path(str(EXAMPLES / "accelerate_loop.py"), run_name="__main__")


def one_epoch_of_lightning(package, module, batches, callbacks=(), **settings):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False, "enable_checkpointing": False}
    trainer = package.Trainer(
        accelerator="cpu", max_epochs=1, logger=False, callbacks=[*callbacks], **quiet, **settings
    )
    trainer.fit(module, batches)


@trap
def lightning_callback():
    import lightning

    from mfud.lightning import MfudCallback

    callback = pickle.loads(pickle.dumps(MfudCallback(run="named_by_lightning")))  # as a spawning strategy does
    batches = parts.loader(parts.training_set())
    settings = {"accumulate_grad_batches": 4, "precision": "bf16-mixed"}
    one_epoch_of_lightning(lightning, with_lightning.Language(), batches, [callback], **settings)


def tiny_lightning(package):
    class Module(package.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Tiny()

        def training_step(self, batch):
            return self.net(batch["words"] if isinstance(batch, dict) else batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Module()


@trap
def older_lightning_package_with_a_batch_of_its_own():
    import pytorch_lightning

    batches = iter([{"words": IDS}] * 2 * STEPS)
    one_epoch_of_lightning(pytorch_lightning, tiny_lightning(pytorch_lightning), batches, accumulate_grad_batches=2)


@trap
def lightning_with_two_optimizers():
    import lightning

    class Manual(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.automatic_optimization = Tiny(), False

        def training_step(self, batch):
            self.manual_backward(self.net(batch))
            for optimizer in self.optimizers():
                optimizer.step()

        def configure_optimizers(self):
            return [torch.optim.SGD(layer.parameters(), lr=0.01) for layer in (self.net.embed, self.net.head)]

    one_epoch_of_lightning(lightning, Manual(), iter([torch.cat([IDS, IDS])] * STEPS))


@trap
def lightning_compiled():
    import lightning

    graphs, module = Graphs(), tiny_lightning(lightning)
    module.net = torch.compile(module.net, backend=graphs, fullgraph=True)
    one_epoch_of_lightning(lightning, module, iter([IDS] * 2 * STEPS), accumulate_grad_batches=2)
    return graphs.count


@trap
def fabric():
    import lightning

    launcher, model = lightning.Fabric(accelerator="cpu", precision="bf16-mixed"), llama_with_lora()
    model, optimizer = launcher.setup(model, torch.optim.SGD(model.parameters(), lr=0.01))
    for _ in range(STEPS):
        for _ in range(2):
            launcher.backward(model(IDS, labels=IDS).loss)
        optimizer.step()
