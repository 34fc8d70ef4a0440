"""Models without a config."""

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from workloads import STEPS, Setting, case, ids, train, update

LENGTHS = [20, 31, 14, 70, 25]


def mlp(*widths):
    layers = [(nn.Linear(a, b), nn.ReLU()) for a, b in zip(widths, widths[1:])]
    return nn.Sequential(*[each for pair in layers for each in pair][:-1])


def convolutions():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 16, 3, stride=2, groups=4),
        nn.ConvTranspose2d(16, 4, 2, stride=2),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(4, 10),
    )


class Block(nn.Module):
    def __init__(self, width, is_fused):
        super().__init__()
        self.qkv, self.out, self.mlp = nn.Linear(width, 3 * width), nn.Linear(width, width), mlp(width, 72, width)
        self.is_fused = is_fused

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (3, -1, 12)).permute(2, 0, 3, 1, 4)
        if self.is_fused:
            mixed = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        else:
            mixed = (q @ k.transpose(-1, -2)).tril().softmax(-1) @ v
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        return x + self.mlp(x)


class Gpt(nn.Module):
    def __init__(self, is_fused=True, recomputes=False):
        super().__init__()
        self.embed, self.positions = nn.Embedding(128, 48), nn.Parameter(torch.zeros(128, 48))
        self.blocks, self.head = nn.ModuleList(Block(48, is_fused) for _ in range(2)), nn.Linear(48, 128)
        self.recomputes = recomputes

    def forward(self, idx):
        x = self.embed(idx) + self.positions[: idx.shape[1]]
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=False) if self.recomputes else block(x)
        return functional.cross_entropy(self.head(x).flatten(0, 1), idx.flatten())


class Recurrent(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.head = nn.Embedding(128, 16), nn.Linear(24, 128)
        self.layers = layer(16, 24, 2, batch_first=True)

    def forward(self, idx):
        return self.head(self.layers(self.embed(idx))[0]).square().mean()


def on(model, batch_of):
    return train(model, lambda step: model(batch_of(step)).square().mean())


@case
def perceptron():
    return on(mlp(20, 50, 5), lambda _: torch.randn(6, 20))


@case(varies=True)
def perceptron_with_batches_of_any_size():
    return on(mlp(20, 50, 5), lambda step: torch.randn(LENGTHS[step], 20))


@case
def convolutional():
    return on(convolutions(), lambda _: torch.randn(2, 3, 17, 17))


@case(varies=True)
def convolutional_at_any_resolution():
    return on(convolutions(), lambda step: torch.randn(2, 3, 41 + 2 * LENGTHS[step], 45))


@case(varies=True)
def audio_of_any_length():
    model = nn.Sequential(nn.Conv1d(1, 8, 10, stride=5), nn.Conv1d(8, 8, 3, stride=2))
    return on(model, lambda step: torch.randn(3, 1, 100 * LENGTHS[step]))


@case
def video():
    return on(nn.Sequential(nn.Conv3d(3, 4, 3), nn.Conv3d(4, 4, (1, 3, 3))), lambda _: torch.randn(2, 3, 5, 9, 9))


@case(varies=True)
def lstm():
    return on(Recurrent(nn.LSTM), lambda step: ids(3, LENGTHS[step]))


@case(varies=True)
def gru():
    return on(Recurrent(nn.GRU), lambda step: ids(3, LENGTHS[step]))


@case
def transformer_of_pytorch():
    layer = nn.TransformerEncoderLayer(32, 4, 40, dropout=0.0)
    return on(nn.TransformerEncoder(layer, 2, enable_nested_tensor=False), lambda _: torch.randn(11, 3, 32))


@case(varies=True)
def transformer_on_features_of_any_length():
    layer = nn.TransformerEncoderLayer(32, 4, 40, dropout=0.0, batch_first=True)
    return on(nn.TransformerEncoder(layer, 2), lambda step: torch.randn(3, LENGTHS[step], 32))


@case
def gpt():
    return on(Gpt(), lambda _: ids(3, 20))


@case(varies=True)
def gpt_at_any_length():
    return on(Gpt(), lambda step: ids(3, LENGTHS[step]))


@case(varies=True)
def attention_written_out():
    return on(Gpt(is_fused=False), lambda step: ids(3, LENGTHS[step]))


@case
def recomputed():
    return on(Gpt(recomputes=True), lambda _: ids(3, 20))


@case
def recomputed_whole_and_reentrant():
    model = mlp(20, 50, 5)

    def loss(_):
        with torch.no_grad():
            target = checkpoint(model, torch.randn(6, 20), use_reentrant=True)
        x = torch.randn(6, 20, requires_grad=True)
        return ((model(x) if Setting.is_counted else checkpoint(model, x, use_reentrant=True)) - target).square().mean()

    return train(model, loss)


@case
def compiled():
    model = Gpt()
    return on(model if Setting.is_counted else torch.compile(model, backend="aot_eager"), lambda _: ids(3, 20))


@case
def layers_called_by_the_script():
    model = Gpt()
    return train(model, lambda _: model.forward(ids(3, 20)))


@case
def unfrozen_halfway():
    model = Gpt()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def loss(step):
        model.requires_grad_(step > 2).head.requires_grad_(True)
        model.blocks[1].requires_grad_(True)
        return model(ids(3, 20))

    return train(model, loss, [optimizer])


@case
def muon():
    model = mlp(20, 50, 50, 5)
    matrices, biases = ([each for each in model.parameters() if each.ndim == ndim] for ndim in (2, 1))
    optimizers = [torch.optim.Muon(matrices), torch.optim.SGD(biases, lr=1e-3)]
    return train(model, lambda _: model(torch.randn(6, 20)).square().mean(), optimizers)


@case
def master_weights():
    model, losses = mlp(20, 50, 5), []
    masters = [each.detach().double().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, lr=1e-3)
    for _ in range(STEPS):
        losses.append(model(torch.randn(6, 20)).square().mean())
        for master, gradient in zip(masters, torch.autograd.grad(losses[-1], model.parameters())):
            master.grad = gradient.double()
        update(optimizer)
        for master, weight in zip(masters, model.parameters()):
            weight.data.copy_(master)
        Setting.after_step()
    return [loss.item() for loss in losses]


@case
def recommender():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.bottom, self.top = nn.Embedding(128, 8), mlp(13, 30, 8), mlp(25, 40, 1)

        def forward(self, dense, sparse):
            features = torch.cat([self.bottom(dense)[:, None], self.table(sparse)], 1)
            return self.top((features @ features.transpose(1, 2)).flatten(1))

    model = Model()
    return train(model, lambda _: model(torch.randn(7, 13), ids(7, 4)).square().mean())


@case(varies=True)
def graphs_of_any_size():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(9, 33), nn.Linear(33, 4)

        def forward(self, nodes, edges):
            hidden = self.first(nodes)
            return self.second(hidden.index_add(0, edges[0], hidden[edges[1]]))

    model = Model()
    return train(model, lambda step: model(torch.randn(LENGTHS[step], 9), torch.randint(14, (2, 40))).square().mean())


@case
def unfrozen_long_after_its_calls_have_settled():
    model = mlp(32, 64, 64, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    model[0].requires_grad_(False)

    def loss(step):
        model[0].requires_grad_(step >= 251)
        return model(torch.ones(4, 32)).sum()

    return train(model, loss, [optimizer], steps=400)
