"""Hand-written loops."""

import copy
import functools
import io
import os

import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from frameworks import parts
from frameworks.traps import (
    IDS,
    STEPS,
    Tiny,
    llama_with_lora,
    train,
    train_llama,
    trap,
)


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


class Masked(Tiny):
    def forward(self, input_ids, attention_mask):
        return super().forward(input_ids * attention_mask)


@trap
def mask_by_position():
    model, padded = Masked(), nn.functional.pad(IDS, (0, 5))
    train(model, lambda: model(padded, padded != 0))


@trap
def whole_model_checkpointed_selectively():
    model, mask = Masked(), torch.ones_like(IDS)
    contexts = functools.partial(create_selective_checkpoint_contexts, lambda *_, **__: CheckpointPolicy.MUST_SAVE)
    train(model, lambda: checkpoint(model, IDS, mask, use_reentrant=False, context_fn=contexts))


@trap
def traced_halfway():
    model, mask = Masked(), torch.ones_like(IDS)
    optimizers, graphs = [torch.optim.SGD(model.parameters(), lr=0.01)], []
    for _ in range(2):
        graphs.append(make_fx(model)(IDS, mask).code)
        train(model, lambda: model(IDS, mask), optimizers, steps=STEPS // 2)
    assert graphs[0] == graphs[1]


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
    train_llama(llama_with_lora())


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
