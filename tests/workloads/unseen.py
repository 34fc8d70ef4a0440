"""Work that no recording shows, and steps that are not recorded."""

import os

import peft
import torch
from torch import nn

from workloads import Setting, case, train
from workloads.libraries import adapted, language, llama, pruned, reference_with_the_adapter_off
from workloads.own_models import mlp, on, perceptron


class OwnKernel(torch.autograd.Function):
    """Multiplies outside PyTorch, as Transformer Engine does."""

    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return torch.from_numpy(x.detach().numpy() @ weight.detach().numpy().T)

    @staticmethod
    def backward(context, gradient):
        (x, weight), rows = context.saved_tensors, gradient.flatten(0, -2).numpy()
        for_weight = rows.T @ x.detach().flatten(0, -2).numpy()
        return torch.from_numpy(gradient.numpy() @ weight.detach().numpy()), torch.from_numpy(for_weight)


def with_own_kernels(model, part):
    for layer in part.modules():
        if isinstance(layer, nn.Linear) and not Setting.is_counted:
            layer.forward = lambda x, layer=layer: OwnKernel.apply(x, layer.weight)
    return model


@case
def own_kernels_with_a_config():
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    model.model.layers[1].input_layernorm.requires_grad_(False)  # a config's count knows only of matrices
    return language(with_own_kernels(model, model.model.layers[1].mlp))


@case
def own_kernels_without_a_config():
    model = mlp(20, 50, 60, 5)
    return on(with_own_kernels(model, model[2]), lambda _: torch.randn(6, 20))


@case
def adapter_on_frozen_weights_with_own_kernels():
    model = adapted(peft.LoraConfig(r=2, target_modules="all-linear"))
    for name, layer in model.named_modules():
        if name.endswith("base_layer"):
            with_own_kernels(model, layer)
    return language(model)


@case
def attention_in_a_kernel_of_its_own():
    model = mlp(20, 50, 5)
    model.add_module("attention", nn.Tanh())  # to a recording, such a kernel is no more than this
    return on(model, lambda _: torch.randn(6, 20))


@case
def input_without_a_tensor():
    model = mlp(20, 50, 5)
    model.forward = lambda texts: nn.Sequential.forward(model, torch.randn(len(texts), 20))
    return on(model, lambda _: ["a text"] * 6)


@case
def pruned_and_not_recorded():
    os.environ["MFUD_RECORD"] = "0"
    return pruned()


@case
def reference_and_not_recorded():
    os.environ["MFUD_RECORD"] = "0"
    return reference_with_the_adapter_off()


@case
def without_a_config_and_not_recorded():
    os.environ["MFUD_RECORD"] = "0"
    return perceptron()


@case
def under_the_scripts_profiler():
    if Setting.is_counted:
        return language(llama())
    with torch.profiler.profile() as profiler:
        losses = language(llama())
    products = sum(event.name == "aten::mm" for event in profiler.events())
    return [[loss, products] for loss in losses]


@case
def with_loader_workers_that_start_in_a_step():
    model = mlp(20, 50, 5)
    loader = torch.utils.data.DataLoader(torch.randn(6, 20), batch_size=6, num_workers=1)
    return train(model, lambda _: (model(torch.randn(6, 20)) + model(next(iter(loader)))).square().mean())
