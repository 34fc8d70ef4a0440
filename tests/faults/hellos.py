"""Lines of nearly 4 MiB, in the shapes that take the most memory or time for their text."""

import itertools
import json
import string

from oracle.records import DATA, read_json

from faults.strain import MIB
from support.daemon import BASE_HELLO

RECORDS = {record["name"]: record for record in read_json(DATA / "expected.json")}
LLAMA, LORA = RECORDS["llama-3.1-8b"], RECORDS["llama-3.1-8b-lora-qv"]
CONFIG = read_json(DATA / LLAMA["config"])


def keys(count, value=0):
    """Keys of three and four letters, none of which means anything to mfud."""
    three, four = itertools.product(string.ascii_letters, repeat=3), itertools.product(string.ascii_uppercase, repeat=4)
    return dict.fromkeys(map("".join, itertools.islice(itertools.chain(three, four), count)), value)


def objects_and_numbers():
    return [[{"a": 0}] * 65_000, [0] * 1_830_000]


def grouped(block, levels):
    return grouped({"blocks": [block]}, levels - 1) if levels else block


def llama(**more):
    return {"model": {**CONFIG, **more}}


def tuned(**more):
    return {"model": CONFIG, "lora": {**LORA["lora"], **more}}


def written(blocks):
    return {"model": {"hidden_size": 8, "blocks": blocks}}


def in_parts(fields):
    return {**llama(), "parts": {f"part{number}": fields for number in range(16)}}


# The fields of a hello; then the oracle's record of what it costs, or a word of the reason why it has no MFU, or None.
ACCEPTED = {
    "labels": (lambda: llama(id2label={str(number): f"label {number}" for number in range(182_000)}), LLAMA),
    "objects and numbers": (lambda: llama(filling=objects_and_numbers()), LLAMA),
    "short keys": (lambda: llama(**keys(480_000)), LLAMA),
    "short strings": (lambda: llama(filling=["a"] * 1_040_000), LLAMA),
    "secrets": (lambda: llama(api_key=[""] * 1_390_000), LLAMA),
    "NaN": (lambda: llama(filling=[float("nan")] * 1_040_000), LLAMA),
    "unknown fields": (lambda: {**keys(480_000), **llama(), "run": "r"}, LLAMA),
    "layer_types": (lambda: llama(model_type="mistral", layer_types=[0] * 2_090_000), "`layer_types`"),
    "lora": (lambda: tuned(filling=objects_and_numbers()), LORA),
    "rank_pattern": (lambda: tuned(rank_pattern=keys(480_000, 8)), LORA),
    "target_modules": (lambda: tuned(target_modules=["a"] * 1_040_000), "`lora.target_modules`"),
    "peft_config": (lambda: llama(peft_config={**LORA["lora"], **keys(480_000)}), LORA),
    "parts": (lambda: in_parts(llama(filling=[[{"a": 0}] * 4000, [0] * 114_000])), None),
    "blocks": (lambda: written([grouped({"type": "linear", "outputs": 8, "label": "l" * 890}, 7)] * 4096), None),
    "masks": (
        lambda: in_parts(
            written([{"type": "attention", "heads": 1, "mask": "window", "span": 10_000_000 + n} for n in range(4060)])
        ),
        "attention masks",
    ),
}
# The fields of a line, and a word of its refusal.
REFUSED = {
    "objects": (lambda: llama(filling=[{"a": 0}] * 520_000), "objects and arrays"),
    "parts": (lambda: {"parts": keys(65_000, {"model": "m" * 44})}, "16 models"),
    "pauses": (lambda: {"type": "step", "step": 1, "t": 1, "paused": keys(480_000)}, "hello"),
    "escapes": (lambda: {"rank": "\x7f" * 4_190_000}, "`rank`"),
}


def line(fields, **more):
    message = {**BASE_HELLO, "flops_per_token": None, **fields, **more}
    text = json.dumps(message, separators=(",", ":"), ensure_ascii=False).encode() + b"\n"
    assert 3.8 * MIB < len(text) < 4 * MIB, len(text)
    return text
