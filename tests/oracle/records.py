"""The counted values on disk, and how an answer of `mfud flops` is held against one. Needs no PyTorch."""

import json
from pathlib import Path

from support.process import mfud

DATA = Path(__file__).resolve().parents[1] / "data/flops"
#: Families whose `other` is nothing but dense convolutions, so that it must be exact too. So it is for a vision tower,
CONVOLVING = ("vit", "dinov2", "clip", "siglip", "whisper", "wav2vec2", "hubert", "deberta")
#: except beside a recurrence, or where patches are averaged by a product.
INEXACT = ("qwen3_5", "qwen3_5_moe", "gemma4")


def read_json(path):
    return json.loads(path.read_text())


def family_path(model_type):
    return DATA / "families" / f"{model_type}.jsonl"


def family_lines(model_type):
    return [json.loads(line) for line in family_path(model_type).read_text().splitlines()]


def restored(changes, base):
    """A config from its difference to the family's first one, in which "-" lists the keys that it lacks."""
    return {key: value for key, value in {**base, **changes}.items() if key not in ("-", *changes.get("-", ()))}


def flops(*args, **options):
    return json.loads(mfud("flops", "--json", *args, **options).stdout)


def refusal(*args):
    done = mfud("flops", *args, check=False)
    assert done.returncode == 2 and not done.stdout, done
    return done.stderr


def flags(record):
    """The flags that ask for what a record has counted."""
    words, images = ["--global-batch-size", record["batch"]], record.get("images", {})
    if "seq_len" in record:
        words += ["--seq-len", record["seq_len"]]
    if "count" in images:
        words += ["--images", images["count"]]
    if "size" in images:
        words += ["--image-size", "{}x{}".format(*images["size"])]
    if "decoder_seq_len" in record:
        words += ["--decoder-seq-len", record["decoder_seq_len"]]
    if lora := record.get("lora"):
        targets = lora["target_modules"]
        words += ["--lora-rank", lora["r"], "--lora-targets", targets if targets == "all-linear" else ",".join(targets)]
    return words


def exact_counts(record, answer):
    """The counts that must be equal to the integer, as the oracle has them and as mfud does."""
    names = {"linear": "linear", "attention": "attention_full", "attention_visible": "attention_masked"}
    if answer["model_type"].startswith(CONVOLVING) or ("images" in record and answer["model_type"] not in INEXACT):
        names["other"] = "other"
    keys = [(part, name) for part in ("forward", "train") for name in names if name in record[part]]
    return {key: record[key[0]][key[1]] for key in keys}, {key: answer[key[0]][names[key[1]]] for key in keys}
