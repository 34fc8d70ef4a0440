"""`mfud.measure`, against counts worked out by hand or by PyTorch's own counter where that one is right."""

import random

import numpy
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import mfud

pytestmark = pytest.mark.torch
SMALL = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "vocab_size": 96, "use_cache": False}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2}
IDS = torch.arange(48).reshape(2, 24)


def counted(model, **inputs):
    with FlopCounterMode(display=False) as counter:
        model(**inputs).logits.sum().backward()
    return counter.get_total_flops()


def build(config, attention="eager", **options):
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention, **options)


def mlp(**options):
    return nn.Sequential(nn.Linear(8, 16, **options), nn.ReLU(), nn.Linear(16, 4, **options))


MLP_FORWARD = 2 * 8 * 16 + 2 * 16 * 4
MLP_TRAIN = 3 * MLP_FORWARD - 2 * 8 * 16  # the input needs no gradient


class Peeking(nn.Module):
    """Looks at a value, which the meta device cannot answer."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *inputs):
        assert inputs[0].isfinite().all()
        return self.inner(*inputs)


on_meta_and_for_real = pytest.mark.parametrize("wrap", [lambda model: model, Peeking], ids=["meta", "real"])


@on_meta_and_for_real
def test_a_perceptron_costs_what_its_matrices_say(wrap):
    example = torch.ones(3, 5, 8)
    assert mfud.measure(wrap(mlp()), example) == (15 * MLP_TRAIN, 15 * MLP_TRAIN, 15)
    assert mfud.measure(wrap(mlp()), example, mode="forward").flops_per_token == MLP_FORWARD
    assert mfud.measure(wrap(mlp()), example, tokens=3).flops_per_token == 5 * MLP_TRAIN


def test_a_model_too_large_for_memory_is_measured_on_the_meta_device():
    model = nn.Linear(1 << 20, 1 << 20, device="meta")
    assert mfud.measure(model, torch.ones(1, 1 << 20), mode="forward").flops == 2 << 40


@on_meta_and_for_real
def test_a_depthwise_convolution_trains_at_three_times_its_forward_cost(wrap):
    model = nn.Sequential(nn.BatchNorm1d(64), nn.Conv1d(64, 64, 3, groups=64))
    assert mfud.measure(wrap(model), torch.ones(2, 64, 12)).flops == 3 * (2 * 2 * 64 * 10 * 3)


@on_meta_and_for_real
def test_recurrent_layers_are_counted(wrap):
    measured = mfud.measure(wrap(nn.LSTM(8, 16, batch_first=True)), torch.ones(2, 5, 8), mode="forward")
    assert measured.flops_per_token == 2 * 4 * 16 * (8 + 16)


@on_meta_and_for_real
@pytest.mark.parametrize("mode", ["train", "forward"])
def test_fused_attention_counts_visible_pairs_and_no_recomputed_scores(wrap, mode):
    class Causal(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm = nn.LayerNorm(16)
            self.layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0.0, batch_first=True)

        def forward(self, x):
            mask = nn.Transformer.generate_square_subsequent_mask(10, device=x.device)
            return self.layer(self.norm(x), mask, is_causal=True)

    measured = mfud.measure(wrap(Causal()), torch.ones(1, 10, 16), mode=mode)
    passes, linear, pair = (3 if mode == "train" else 1), 10 * 2 * (4 * 16 * 16 + 2 * 16 * 32), 4 * 16
    assert measured.flops_full_attention == passes * (linear + 100 * pair)
    assert measured.flops == passes * (linear + 55 * pair)


@on_meta_and_for_real
@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_is_not_model_flops(wrap, reentrant):
    class Checkpointed(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.mlp = nn.LayerNorm(8), mlp()

        def forward(self, x):
            return checkpoint(self.mlp, self.norm(x), use_reentrant=reentrant)

    assert mfud.measure(wrap(Checkpointed()), torch.ones(1, 8)).flops == 3 * MLP_FORWARD


def test_a_llama_with_fused_attention_agrees_with_the_counter_on_eager_attention():
    config = transformers.LlamaConfig(**SMALL, **HEADS)
    full = counted(build(config), input_ids=IDS)
    with torch.device("meta"):
        hollow = build(config, "sdpa")
    measured = mfud.measure(hollow, {"input_ids": IDS})
    hidden_pairs = 2 * 2 * (24 * 23 // 2)  # in two layers, for two sequences
    assert measured == (full - 3 * 4 * 32 * hidden_pairs, full, 48)


def test_a_padded_batch_with_labels_needs_no_weights():
    config = transformers.LlamaConfig(**SMALL, **HEADS)
    with torch.device("meta"):
        hollow = build(config, "sdpa")
    batch = {"input_ids": IDS, "attention_mask": (IDS < 40).long(), "labels": IDS}
    measured = mfud.measure(hollow, batch)
    assert (measured.flops_full_attention, measured.tokens) == (counted(build(config), input_ids=IDS), 48)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_grouped_experts_cost_as_much_as_the_same_experts_in_a_loop(dtype):
    config = transformers.MixtralConfig(**SMALL, **HEADS, num_local_experts=4, num_experts_per_tok=2)
    expected = counted(build(config, experts_implementation="eager"), input_ids=IDS)
    grouped = build(config, experts_implementation="grouped_mm", dtype=dtype)
    assert mfud.measure(grouped, {"input_ids": IDS}).flops == expected


def test_experts_that_run_without_being_chosen_are_left_out():
    def llama4(chosen):
        sizes = {"intermediate_size_mlp": 64, "head_dim": 8, "num_local_experts": 4, "num_experts_per_tok": chosen}
        return build(transformers.Llama4TextConfig(**SMALL, **HEADS, **sizes))

    one_expert = 3 * 48 * 2 * (2 * 3 * 32 * 64)
    assert mfud.measure(llama4(1), {"input_ids": IDS}).flops == counted(llama4(4), input_ids=IDS) - 3 * one_expert


@on_meta_and_for_real
def test_the_model_and_the_random_state_stay_as_they_were(wrap):
    model = wrap(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8), nn.Dropout())).eval()
    example = torch.randn(4, 8)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    random_state = torch.get_rng_state()
    mfud.measure(torch.compile(model, backend="eager"), example)
    assert torch.equal(random_state, torch.get_rng_state())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())
    assert not model.training and all(parameter.grad is None for parameter in model.parameters())


def test_the_generators_of_python_and_numpy_stay_as_they_were():
    class Noisy(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs) * random.random() * numpy.random.rand()

    random.seed(1)
    numpy.random.seed(1)
    mfud.measure(Noisy(8, 8), torch.ones(1, 8))
    assert (random.random(), numpy.random.rand()) == (random.Random(1).random(), numpy.random.RandomState(1).rand())


@pytest.mark.parametrize(
    ("model", "example", "message"),
    [
        (mlp().requires_grad_(False), torch.ones(1, 8), 'mode="forward"'),
        (nn.LayerNorm(8), torch.ones(1, 8), "no matrix product"),
        (Peeking(mlp(device="meta")), torch.ones(1, 8), "give it weights"),
        (mlp(), torch.ones(0, 8), "no tokens"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_the_reason(model, example, message):
    with pytest.raises(ValueError, match=message):
        mfud.measure(model, example)


@on_meta_and_for_real
@pytest.mark.parametrize(("layer", "gates"), [(nn.LSTM, 4), (nn.GRU, 3), (nn.RNN, 1)])
def test_a_recurrent_layer_trains_without_the_gradients_that_nothing_needs(wrap, layer, gates):
    of_input, of_state = 2 * gates * 16 * 8, 2 * gates * 16 * 16
    measured = mfud.measure(wrap(layer(8, 16, batch_first=True)), torch.ones(2, 5, 8))
    assert measured.flops == 10 * (2 * of_input + 3 * of_state) - 2 * of_state  # the first states are constants


class Using(nn.Module):
    """Multiplies by one matrix as usual, and hands the result and a second matrix to `use`."""

    def __init__(self, use):
        super().__init__()
        self.first, self.second, self.use = nn.Linear(8, 8), nn.Parameter(torch.ones(8, 8)), use

    def forward(self, x):
        return self.use(self.first(x), self.second)


class Recomputing(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        context.save_for_backward(x, weight)
        return (x @ weight.T).exp()

    @staticmethod
    def backward(context, gradient):
        x, weight = context.saved_tensors
        gradient = gradient * (x @ weight.T).exp()
        return gradient @ weight, gradient.T @ x


@on_meta_and_for_real
@pytest.mark.parametrize(
    ("use", "passes"),
    [
        (lambda x, weight: x.clone().addmm_(x, weight), 3),
        (lambda x, weight: x[None].clone().baddbmm_(x[None], weight[None]), 3),
        (lambda x, weight: x @ torch.cat([weight, weight], 1).tanh(), 6),
        (lambda x, weight: functional.bilinear(x, x, weight[None]), 4),  # it has three gradients
        (Recomputing.apply, 3),
        (lambda x, weight: x * weight[:5], 0),
    ],
    ids=["in place", "batched in place", "joined", "bilinear", "recomputing function", "no product"],
)
def test_a_matrix_may_be_used_in_many_ways(wrap, use, passes):
    assert mfud.measure(wrap(Using(use)), torch.ones(5, 8)).flops == (2 + passes) * 2 * 5 * 8 * 8


class OwnKernel(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        output = torch.empty_like(x)
        numpy.matmul(x.detach().numpy(), weight.detach().numpy(), out=output.numpy())
        return output

    @staticmethod
    def backward(context, gradient):
        return gradient, gradient.new_ones(8, 8)


@pytest.mark.parametrize("prepare", [lambda weight: weight, lambda weight: weight.T.contiguous()], ids=["own", "copy"])
def test_a_matrix_that_is_trained_by_an_unseen_kernel_is_refused(prepare):
    model = Using(lambda x, weight: OwnKernel.apply(x, prepare(weight)))
    with pytest.raises(ValueError, match="matrix second got a gradient but entered no counted product"):
        mfud.measure(model, torch.ones(5, 8))


@pytest.fixture(scope="module")
def flash_attention():
    """Stands in for flash-attn, which needs a GPU: its operators' names and arguments, with no work behind them."""
    library = torch.library.Library("flash_attn", "FRAGMENT")
    shared = (
        "Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, bool causal, "
        "int window_size_left=-1, int window_size_right=-1"
    )
    for name, arguments in (("forward", shared), ("backward", f"Tensor dout, {shared}")):
        library.define(f"_flash_attn_varlen_{name}({arguments}) -> Tensor")
        library.impl(f"_flash_attn_varlen_{name}", lambda first, *_: first.clone(), "CompositeExplicitAutograd")

    class Attention(torch.autograd.Function):
        @staticmethod
        def forward(context, x, offsets, *mask):
            query = x.view(-1, 2, 4)
            context.arguments = (query, query[:, :1], query[:, :1], offsets, offsets, *mask)
            return torch.ops.flash_attn._flash_attn_varlen_forward(*context.arguments)

        @staticmethod
        def backward(context, gradient):
            gradient = torch.ops.flash_attn._flash_attn_varlen_backward(gradient, *context.arguments)
            return gradient.flatten(1), *[None] * (len(context.arguments) - 4)

    yield Attention.apply
    del library


@on_meta_and_for_real
@pytest.mark.parametrize(("mask", "pairs"), [((False,), 9 + 25), ((True,), 6 + 15), ((True, 1), 5 + 9)])
def test_flash_attention_costs_the_visible_pairs_of_each_sequence(wrap, flash_attention, mask, pairs):
    offsets = torch.tensor([0, 3, 8])
    measured = mfud.measure(wrap(Using(lambda x, _: flash_attention(x, offsets, *mask))), torch.ones(8, 8))
    linear, pair = 2 * 2 * 8 * 8 * 8, 3 * 4 * 8
    assert measured[:2] == (linear + pairs * pair, linear + (9 + 25) * pair)


def test_the_daemon_labels_the_cost_as_measured(daemon):
    example = torch.ones(3, 5, 8)
    measured = mfud.measure(mlp(), example)
    with mfud.Tracker(measured, socket=daemon.socket, warmup_steps=0, device={"peak_tflops": 1}) as tracker:
        tracker.add(example)
        tracker.step()
    scrape = daemon.until("mfud_model_flops_total", 15 * MLP_TRAIN)
    assert scrape.get("mfud_run_info", flops_source="measured") == 1
