"""Ways of writing a loop that fool or crash hooks. Each is a run of its own, named after its function.

Unless it says otherwise, each makes STEPS steps of two micro-batches of TOKENS tokens.
"""

import copy
import gc
import io
import json
import logging
import os
import pickle
import runpy
import sys
import traceback
import warnings
from pathlib import Path

import peft
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from frameworks import parts, with_lightning, with_trainer

STEPS, TOKENS = 4, 3 * 8
IDS = torch.arange(TOKENS).reshape(3, 8) + 1
EXAMPLES = Path(__file__).parents[2] / "examples"
traps = []


def trap(function):
    traps.append(function)
    return function


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(32, 8), nn.Linear(8, 8), nn.Linear(8, 32)

    def forward(self, idx):
        return self.head(self.mix(self.embed(idx))).square().mean()


class Broken(Tiny):
    def forward(self, idx):
        hidden = self.embed(idx)
        torch._dynamo.graph_break()
        return self.head(hidden).square().mean()


def train(model, loss=None, optimizers=None, steps=STEPS):
    optimizers = optimizers or [torch.optim.SGD(model.parameters(), lr=0.01)]
    for _ in range(steps):
        for _ in range(2):
            (loss() if loss else model(IDS)).backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()


def train_llama(model, call=None):
    train(model, lambda: (call or model)(input_ids=IDS, labels=IDS).loss)


class Graphs:
    """A backend for torch.compile that counts what it is given."""

    def __init__(self):
        torch._dynamo.reset()
        gc.collect()  # the models of earlier traps, which share this one's class
        self.count = 0

    def __call__(self, graph, inputs):
        self.count += 1
        return graph.forward


@trap
def dictionary_batch():
    class Wrapped(Tiny):
        def forward(self, batch):
            return super().forward(batch["input_ids"])

    model = Wrapped()
    train(model, lambda: model({"input_ids": IDS}))


@trap
def keyword_of_its_own():
    model = Tiny()
    train(model, lambda: model(idx=IDS))


@trap
def small_module_first():
    model, small, stranger = Tiny(), nn.Linear(4, 1), nn.Linear(4, 1000)
    optimizer = torch.optim.SGD([*small.parameters(), *model.parameters()], lr=0.01)
    train(model, lambda: stranger(torch.ones(3, 4)).mean() + small(torch.ones(3, 4)).sum() + model(IDS), [optimizer])


@trap
def two_optimizers():
    model = Tiny()
    layers = (model.embed, model.mix, model.head)
    train(model, optimizers=[torch.optim.SGD(layer.parameters(), lr=0.01) for layer in layers])


@trap
def optimizer_that_calls_its_base():
    class Logged(torch.optim.SGD):
        def step(self):
            return super().step()

    model = Tiny()
    train(model, optimizers=[Logged(model.parameters(), lr=0.01)])


@trap
def reference_pass():
    model = Tiny()
    reference = copy.deepcopy(model)

    def loss():
        with torch.no_grad():
            baseline = model.eval()(IDS) + reference(IDS)
        return model.train()(IDS) - baseline

    train(model, loss)


@trap
def evaluation_with_gradients():
    model = Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    for _ in range(2):
        train(model.train(), optimizers=optimizers, steps=STEPS // 2)
        model.eval()(IDS)


@trap
def never_in_training_mode():
    train(Tiny().eval())


@trap
def whole_model_checkpointed():
    model = Tiny()
    train(model, lambda: checkpoint(model, IDS, use_reentrant=False))


@trap
def reentrant_checkpointing():
    model = parts.llama()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    train_llama(model)


@trap
def other_checkpointing():
    model = parts.llama()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    train_llama(model)


@trap
def lora():
    train_llama(peft.get_peft_model(parts.llama(), peft.LoraConfig(r=2, target_modules=["q_proj"])))


@trap
def whole_llama():
    train_llama(parts.llama())


@trap
def direct_forward():
    model = parts.llama()
    train_llama(model, model.forward)


@trap
def autocast():
    model = Tiny()
    train(model, torch.autocast("cpu", torch.bfloat16)(lambda: model(IDS)))


@trap
def frozen_layers():
    model = parts.llama()
    model.model.layers.requires_grad_(False)
    train_llama(model)


@trap
def skipped_update():
    """The second step overflows."""
    model, scaler = Tiny(), torch.amp.GradScaler("cpu")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(STEPS):
        for _ in range(2):
            scaler.scale(model(IDS) * (torch.inf if step == 1 else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()


@trap
def copied_and_exported():
    model = Tiny()
    train(model)
    file = io.BytesIO()
    torch.save(model, file)
    expected = model.eval()(IDS)
    copies = [copy.deepcopy(model), torch.fx.symbolic_trace(model), torch.export.export(model, (IDS,)).module()]
    return {"mentions_mfud": b"mfud" in file.getvalue(), "same": [bool(each(IDS) == expected) for each in copies]}


@trap
def compiled_wrapper():
    graphs = Graphs()
    train(torch.compile(Tiny(), backend=graphs, fullgraph=True))
    return graphs.count


@trap
def compiled_after_the_optimizer():
    graphs, model = Graphs(), Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    train(torch.compile(model, backend=graphs, fullgraph=True), optimizers=optimizers)
    return graphs.count


@trap
def compiled_in_place():
    graphs, model = Graphs(), Tiny()
    model.compile(backend=graphs, fullgraph=True)
    train(model)
    return graphs.count


@trap
def compiled_halfway():
    graphs, model = Graphs(), Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    train(model, optimizers=optimizers, steps=STEPS // 2)
    train(torch.compile(model, backend=graphs, fullgraph=True), optimizers=optimizers, steps=STEPS // 2)
    return graphs.count


@trap
def compiled_with_a_graph_break():
    """Two graphs, one on each side."""
    graphs, model = Graphs(), Broken()
    train(model, torch.compile(lambda: model(IDS), backend=graphs))
    return graphs.count


@trap
def compiled_function():
    graphs, model = Graphs(), Tiny()
    train(model, torch.compile(lambda: model(IDS), backend=graphs, fullgraph=True))
    return graphs.count


@trap
def compiled_function_declared():
    os.environ["MFUD_DECLARE"] = json.dumps({"tokens_per_step": 2 * TOKENS, "flops_per_token": 1000})
    return compiled_function()


@trap
def compiled_teacher_first():
    graphs, model = Graphs(), Tiny()
    teacher = torch.no_grad()(torch.compile(Tiny(), backend=graphs, fullgraph=True))
    train(model, lambda: -teacher(IDS) + model(IDS))
    return graphs.count


@trap
def compiled_function_over_hooks():
    """Tracing takes its long way through a module that has hooks."""
    graphs, model = Graphs(), Tiny()
    model.mix.register_forward_hook(lambda module, inputs, output: output * 2)
    train(model, torch.compile(lambda: model(IDS), backend=graphs, fullgraph=True))
    return graphs.count


@trap
def compiled_function_halfway():
    """Two steps in sight and twelve out of it."""
    graphs, model = Graphs(), Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    train(model, optimizers=optimizers, steps=2)
    train(model, torch.compile(lambda: model(IDS), backend=graphs, fullgraph=True), optimizers, steps=12)
    return graphs.count


@trap
def inner_loop():
    """Between the model's steps, another optimizer makes many updates to something else."""
    model, noise = Tiny(), torch.zeros(3, requires_grad=True)
    optimizers, inner = [torch.optim.SGD(model.parameters(), lr=0.01)], torch.optim.SGD([noise], lr=0.01)
    for _ in range(STEPS):
        train(model, optimizers=optimizers, steps=1)
        train(None, noise.sum, [inner], steps=10)


@trap
def input_without_a_tensor():
    class Textual(Tiny):
        def forward(self, text):
            return super().forward(IDS)

    model = Textual()
    train(model, lambda: model("some words"))


@trap
def misspelt_declaration():
    os.environ["MFUD_DECLARE"] = '{"log_evry": 2}'
    train(Tiny())


def train_with_tracker(tracker, model, optimizers):
    for _ in range(STEPS):
        train(model, optimizers=optimizers, steps=1)
        tracker.add(tokens=1000)
        tracker.step()
    tracker.close()


@trap
def own_tracker_first():
    import mfud

    tracker, model = mfud.Tracker(), Tiny()
    train_with_tracker(tracker, model, [torch.optim.SGD(model.parameters(), lr=0.01)])


@trap
def own_tracker_later():
    import mfud

    model = Tiny()
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01)]
    model(IDS)
    train_with_tracker(mfud.Tracker(), model, optimizers)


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
    model = peft.get_peft_model(parts.llama(), peft.LoraConfig(r=2, target_modules=["q_proj"]))
    one_epoch_of_trainer(model, [Reporter(), callback], bf16=True, eval_on_start=True)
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
    trainer = package.Trainer(accelerator="cpu", max_epochs=1, logger=False, callbacks=[*callbacks], **quiet, **settings)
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
def compiled_optimizer():
    """Last, since its warning comes at exit."""
    graphs, model = Graphs(), Tiny()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    optimizer.step = torch.compile(optimizer.step, backend=graphs)
    train(model, optimizers=[optimizer])
    return graphs.count


class Said(logging.Handler):
    def __init__(self):
        super().__init__()
        self.lines = []

    def emit(self, record):
        self.lines.append(record.getMessage())
        print(self.lines[-1])


def main(wanted):
    results, said = {}, Said()
    logging.getLogger("mfud").addHandler(said)
    for function in traps:
        if wanted and function.__name__ not in wanted:
            continue
        os.environ.update(MFUD_RUN=function.__name__, MFUD_DECLARE="")
        said.lines = []
        if guard := sys.modules.get("mfud._guard"):
            guard._warned.clear()
        with warnings.catch_warnings(record=True) as caught:
            try:
                outcome = {"result": function()}
            except Exception:
                outcome = {"crash": traceback.format_exc()}
        results[function.__name__] = {**outcome, "said": said.lines, "warned": [str(each.message) for each in caught]}
    Path("results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1:])
