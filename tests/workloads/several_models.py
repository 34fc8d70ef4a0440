"""Steps in which more than one model runs, or one runs more than once."""

import copy

import torch
from torch import nn

from workloads import STEPS, Setting, case, ids, train, update
from workloads.own_models import Gpt, convolutions, mlp


def adversarial(penalty):
    generator, critic, losses = mlp(8, 40, 20), mlp(20, 30, 1), []
    optimizers = [torch.optim.SGD(each.parameters(), lr=1e-3) for each in (critic, generator)]
    for _ in range(STEPS):
        real, fake = torch.randn(6, 20, requires_grad=penalty), generator(torch.randn(6, 8))
        scores = critic(real)
        loss = critic(fake.detach()).mean() - scores.mean()
        if penalty:
            Setting.twice = True
            loss = loss + torch.autograd.grad(scores.sum(), real, create_graph=True)[0].square().sum()
            Setting.twice = False
        loss.backward()
        update(optimizers[0])
        (-critic(fake).mean()).backward()
        update(optimizers[1])
        Setting.after_step()
        losses.append(loss.item())
    return losses


@case
def generator_and_critic():
    return adversarial(penalty=False)


@case
def gradient_penalty():
    return adversarial(penalty=True)


@case
def encoder_and_decoder_called_apart():
    model = nn.ModuleDict({"encoder": mlp(30, 40, 8), "decoder": mlp(4, 40, 30)})

    def loss(_):
        mean, spread = model.encoder(torch.randn(6, 30)).chunk(2, -1)
        return model.decoder(mean + spread * torch.randn(6, 4)).square().mean()

    return train(model, loss)


@case
def teacher():
    student, larger = mlp(20, 30, 5), torch.no_grad()(mlp(20, 90, 90, 5).eval())
    return train(student, lambda _: (larger(x := torch.randn(6, 20)) - student(x)).square().mean())


@case
def teacher_in_some_steps():
    student, larger = mlp(20, 30, 5), mlp(20, 90, 90, 5).requires_grad_(False)
    return train(student, lambda step: (student(x := torch.randn(6, 20)) - (larger(x) if step % 2 else 0)).mean())


@case
def two_views_and_a_moving_average():
    online = convolutions()
    target = copy.deepcopy(online).requires_grad_(False)

    def loss(_):
        views = [torch.randn(4, 3, 17, 17), torch.randn(4, 3, 9, 9)]
        return sum((online(view) @ target(other).T).mean() for view, other in (views, views[::-1]))

    return train(online, loss)


@case
def perceptual_loss():
    model, judge = nn.Conv2d(3, 3, 3, padding=1), convolutions().eval().requires_grad_(False)
    return train(model, lambda _: (judge(model(x := torch.randn(2, 3, 17, 17))) - judge(x)).square().mean())


@case
def probe_on_a_frozen_encoder():
    encoder, probe = convolutions().requires_grad_(False), nn.Linear(10, 3)
    return train(probe, lambda _: probe(encoder(torch.randn(2, 3, 17, 17))).square().mean())


@case
def accumulation_that_grows():
    model = Gpt()
    return train(model, lambda step: sum(model(ids(3, 20)) for _ in range(1 + step)))


@case
def optimizer_with_a_closure():
    model, losses = mlp(20, 30, 5), []
    optimizer, x = torch.optim.LBFGS(model.parameters(), max_iter=3, lr=0.1), torch.randn(6, 20)

    def closure():
        optimizer.zero_grad()
        loss = model(x).square().mean()
        loss.backward()
        return loss

    for _ in range(STEPS):
        losses.append(optimizer.step(closure).item())
        Setting.after_step()
    return losses
