"""What the client reads from real batches and models."""

import collections
import random

import numpy
import peft
import pytest
import torch
import transformers
from training.wire import BASE

import mfud

pytest_plugins = ["training.fixtures"]
pytestmark = [pytest.mark.torch, pytest.mark.usefixtures("said")]
arrays = pytest.mark.parametrize("array", [torch.tensor, numpy.array], ids=["torch", "numpy"])
IDS = torch.zeros(2, 8, dtype=torch.long)


def llama():
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, vocab_size=32))


class ByRows(collections.UserDict):
    """Iterates as a TensorDict does."""

    def __iter__(self):
        return iter([ByRows(), ByRows()])


@pytest.mark.parametrize(
    "batch",
    [
        IDS,
        ByRows(input_ids=IDS),
        IDS.numpy(),
        (IDS, IDS[:, 0]),
        [{"input": IDS}, IDS],
        {"input_ids": IDS, "labels": torch.full((2, 8), -100)},  # a prompt carries no loss, and is computed
        {"input_ids": None, "inputs_embeds": torch.zeros(2, 8, 5)},
        {"input_ids": IDS, "attention_mask": torch.ones(2, 1, 8, 8)},
        transformers.BatchEncoding({"input_ids": IDS}),
        collections.namedtuple("Batch", "labels tokens")(None, IDS),
        # Any read of a value fails on the meta device, as it would wait on an accelerator other than CUDA.
        {name: IDS.to("meta") for name in ("input_ids", "attention_mask", "position_ids", "cu_seqlens")},
    ],
    ids=lambda batch: type(batch).__name__,
)
def test_where_padding_cannot_be_seen_shapes_are_counted_and_slots_left_out(recorder, said, batch):
    assert recorder.totals(batch) == {"tokens": 16, "length_squares": 128, "samples": 2}
    assert said() == []


def test_a_tensor_is_not_taken_for_the_one_before(recorder):
    features = IDS.float()  # two samples of eight features each
    totals = recorder.totals(IDS, IDS, IDS[:, :4], IDS, features, IDS.numpy(), IDS)
    assert totals == {"tokens": 5 * 16 + 8 + 2, "length_squares": 5 * 128 + 32 + 2, "samples": 7 * 2}


@arrays
@pytest.mark.parametrize("form", ["left", "right", "numbered", "positions", "boundaries"])
def test_random_packings_give_their_documents_lengths(recorder, array, form):
    generator = random.Random(0)
    batches, lengths, slots = [], [], 0
    for _ in range(200):
        first, pad_position = generator.choice([0, 2]), generator.choice([0, 1])
        most = 1 if form in ("left", "right") else 5
        rows = [[generator.randint(1, 9) for _ in range(generator.randint(1, most))] for _ in range(3)]
        width = max(map(sum, rows)) + generator.randint(0, 3)
        on_left = form == "left" or (form != "right" and generator.random() < 0.5)

        def padded(row, filler, width=width, on_left=on_left):
            return [filler] * (width - len(row)) + row if on_left else row + [filler] * (width - len(row))

        batch = {"input_ids": [[7] * width] * 3, "attention_mask": [padded([1] * sum(row), 0) for row in rows]}
        if form == "numbered":
            batch["attention_mask"] = [padded([i for i, n in enumerate(row, 1) for _ in range(n)], 0) for row in rows]
        elif form == "positions":
            batch["position_ids"] = [padded([first + i for n in row for i in range(n)], pad_position) for row in rows]
        elif form == "boundaries":
            ends = numpy.cumsum([0, *(n for row in rows for n in row)]).tolist()
            batch = {"input_ids": [[7] * 3 * width], "cu_seq_lens_q": [*ends, -1, -1]}
        batches.append({name: array(value) for name, value in batch.items()})
        lengths += [n for row in rows for n in row]
        slots += 3 * width
    expected = {"tokens": sum(lengths), "slots": slots, "length_squares": sum(n * n for n in lengths)}
    assert recorder.totals(*batches) == {**expected, "samples": sum(len(batch["input_ids"]) for batch in batches)}


@arrays
@pytest.mark.parametrize(
    ("mask", "lengths"),
    [([[0, 1, 1, 2, 2, 2], [1, 2, 3, 3, 0, 0]], [2, 3, 1, 1, 2]), ([[1, 0, 1, 1, 0]], [3]), ([[1], [0]], [1])],
    ids=["numbered", "with a hole", "one wide"],
)
def test_a_mask_may_number_its_packed_documents(recorder, array, mask, lengths):
    totals = recorder.totals({"input_ids": array(mask), "attention_mask": array(mask)})
    assert (totals["tokens"], totals["length_squares"]) == (sum(lengths), sum(n * n for n in lengths))


@pytest.mark.parametrize("boundaries", [False, True])
def test_the_packs_of_transformers_own_collator_are_read(recorder, boundaries):
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=boundaries)
    totals = recorder.totals(collate([{"input_ids": [1] * 2048}] * 4))
    assert (totals["tokens"], totals["length_squares"]) == (8192, 16_777_216)


@arrays
def test_squares_do_not_overflow_32_bits(recorder, array):
    ids, narrow = array(numpy.zeros((1, 65_536), "int32")), lambda values: array(numpy.array(values, "int32"))
    forms = {"cu_seqlens": narrow([0, 65_536]), "position_ids": narrow([range(65_536)]), "attention_mask": ids + 1}
    for name, value in forms.items():
        assert recorder.totals({"input_ids": ids, name: value})["length_squares"] == 1 << 32


def test_positions_shared_by_all_rows_and_rows_of_one_token(recorder):
    assert recorder.totals({"input_ids": IDS, "position_ids": torch.arange(8)[None] % 4})["length_squares"] == 4 * 16
    assert recorder.totals({"input_ids": IDS[:, :1], "position_ids": IDS[:, :1]})["length_squares"] == 2


@pytest.mark.parametrize("with_positions", [False, True])
def test_the_slices_of_a_context_split_add_up_to_the_whole(recorder, with_positions):
    halves = [[0, 1, 6, 7], [2, 3, 4, 5]]  # as ring attention balances its load
    batches = [
        {"input_ids": IDS[:, :4], "position_ids": torch.tensor([half]) if with_positions else None} for half in halves
    ]
    totals = recorder.totals(*batches, parallel={"cp": 2}, token_scope="shard")
    assert totals == {"tokens": 16, "length_squares": 128, "samples": 2}


def test_batches_that_hide_their_padding_get_the_defaults_beside_those_that_show_it(recorder):
    with recorder.tracker(seq_len=100, device="cpu") as tracker:
        tracker.add({"input_ids": IDS, "attention_mask": torch.arange(8).expand(2, 8) < 5})
        tracker.add(tokens=200)
        tracker.add(tokens=torch.tensor(100))
        tracker.step()
        tracker.add(IDS)  # of a step that never ends
    report = recorder.messages()[-2]
    assert (report["tokens"], report["slots"], report["length_squares"]) == (310, 316, 50 + 3 * 100**2)


def test_images_and_decoders(recorder):
    images = {"pixel_values": torch.zeros(3, 3, 224, 224)}
    assert recorder.totals(images, model=transformers.ViTConfig())["tokens"] == 3 * 197
    not_yet_normalised = torch.zeros(3, 3, 224, 224, dtype=torch.uint8)
    assert recorder.totals(not_yet_normalised, model=transformers.ViTConfig())["tokens"] == 3 * 197
    pairs = {"input_ids": IDS, "labels": torch.tensor([[1, 2, -100], [1, 2, 3]])}
    assert recorder.totals(pairs, model=transformers.T5Config())["decoder_tokens"] == 5


@pytest.mark.parametrize(
    ("batch", "expected"),
    [
        ({"input_ids": torch.zeros(1, 8000), "attention_mask": torch.arange(8000)[None] < 5000}, (0.25, 0.4)),
        ({"input_ids": torch.zeros(1, 2000), "attention_mask": torch.ones(1, 2000)}, (0.1, 0.1)),
    ],
    ids=["padded", "shorter-than-declared"],
)
def test_mfu_is_of_real_tokens_and_hfu_of_slots(daemon, clock, batch, expected):
    tracker = mfud.Tracker(**BASE, socket=daemon.socket, seq_len=8000)
    for _ in range(10):
        tracker.add({name: tensor.long() for name, tensor in batch.items()})
        clock.steps(tracker, 1, micro_batches=[])
    scrape = daemon.until("mfud_step", 10)
    assert (scrape.get("mfud_mfu_ratio"), scrape.get("mfud_hfu_ratio")) == pytest.approx(expected)


def test_config_lora_and_recomputation_are_found_through_wrappers(recorder):
    model = llama()
    model.activation_checkpointing_enable()
    holder = torch.nn.ModuleDict({"model": peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj"]))})
    hello = recorder.hello(torch.compile(torch.nn.DataParallel(holder), backend="eager"))
    assert (hello["model"]["hidden_size"], hello["model"]["architectures"]) == (16, ["LlamaForCausalLM"])
    assert (hello["lora"]["r"], hello["lora"]["target_modules"], hello["recompute"]) == (4, ["q_proj"], "full")
    assert not {"model", "lora"} & recorder.hello(holder, flops_per_token=1e9).keys()


def test_a_child_of_any_name_is_the_model_only_if_it_is_what_is_trained(recorder):
    tuned = peft.get_peft_model(llama(), peft.LoraConfig(r=4, target_modules=["q_proj"]))
    hello = recorder.hello(torch.nn.ModuleDict({"backbone": tuned, "head": torch.nn.Linear(16, 2)}))
    assert (hello["model"]["model_type"], hello["lora"]["r"]) == ("llama", 4)
    encoder = llama().requires_grad_(False)
    assert "model" not in recorder.hello(torch.nn.ModuleDict({"encoder": encoder, "unet": torch.nn.Linear(2, 2)}))


def test_the_hello_says_which_weights_are_frozen(recorder, said):
    model = llama()
    assert "mfud_module" not in recorder.hello(model)["model"]
    model.model.layers.requires_grad_(False)
    trained = recorder.hello(model)["model"]["mfud_module"]["trained"]
    assert {name for name in trained if trained[name]} == {"model.embed_tokens", "lm_head"}
    assert said() == []


def test_a_module_without_a_config_leaves_the_model_to_the_daemon(recorder, said):
    assert "model" not in recorder.hello(torch.nn.Linear(2, 2))
    assert said() == []


def test_calls_inside_compiled_code_neither_break_nor_recompile_it(recorder):
    graphs = []
    with recorder.tracker(device="cpu") as tracker:

        @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        def double(batch):
            tracker.add(batch)
            tracker.add(tokens=5)
            with tracker.forward():
                return batch * 2

        for _ in range(4):
            assert double(IDS + 1).sum() == 32
            tracker.step()
    assert len(graphs) <= 2
    assert recorder.messages()[-2]["tokens"] == 4 * 5


def test_numbers_added_in_compiled_code_do_not_recompile_it_as_the_sums_change(recorder):
    graphs = []
    with recorder.tracker(device="cpu") as tracker:

        @torch.compile(fullgraph=True, backend=lambda graph, _: graphs.append(graph) or graph)
        def triple(batch):
            tracker.add(tokens=5)
            return batch * 3

        for _ in range(6):
            for batch in tracker.iterate([IDS] * 12):
                with tracker.forward():
                    triple(batch)
            tracker.step()
    assert len(graphs) <= 3
    assert recorder.messages()[-2]["tokens"] == 6 * 12 * 5
