"""Counts the expected values again and writes them to tests/data/flops.

    PYTHONPATH=tests python -m oracle.regenerate [NAME...]

A NAME is a model_type, or the name of a record of expected.json; without any, everything is counted.
"""

from __future__ import annotations

import json
import random
import sys
import warnings

import torch
import transformers
from transformers.models.auto.configuration_auto import model_type_to_module_name
from transformers.pytorch_utils import Conv1D

from oracle import cases
from oracle.count_flops import build, count, parse
from oracle.records import DATA, family_path, read_json

BATCH, SEQ_LEN, DECODER_SEQ_LEN = 2, 23, 11
#: The head of a family's other cases is the first of these that it has.
PRETRAINING = ("ForConditionalGeneration", "MTModel", "ForMaskedLM", "ForCausalLM", "LMHeadModel", "ForCTC")
HEADS = (
    *PRETRAINING,
    "ForImageClassification",
    "ForPreTraining",
    "ForSequenceClassification",
    "ForTokenClassification",
    "ForQuestionAnswering",
    "ForAudioClassification",
    "WithProjection",
)
#: BioNeMo's models have no class in transformers, and are counted as the one with the same matrices.
TWIN = {
    "model_type": "esm",
    "architectures": ["EsmForMaskedLM"],
    "position_embedding_type": "rotary",
    "pad_token_id": 1,
}


def classes(model_type):
    """The family's model classes: the one that it is pre-trained as, then the other heads, then those without one."""
    if named := cases.FAMILIES[model_type].classes:
        return named
    module = getattr(transformers.models, model_type_to_module_name(model_type))
    config_class = transformers.CONFIG_MAPPING[model_type]
    endings = (*HEADS, "Model")
    names = [name for name in module.__all__ if name.endswith(endings) and "pretrained" not in name.lower()]
    names = [name for name in names if getattr(module, name).config_class is config_class]
    return sorted(names, key=lambda name: (next(i for i, end in enumerate(endings) if name.endswith(end)), name))


def variants(model_type, first_only):
    """The family's base config, and each case as changes to it and options of the count."""
    family = cases.FAMILIES[model_type]
    first, *others = classes(model_type)
    heads = [{"architectures": [name], "num_labels": 2 if name.endswith("Answering") else 3} for name in others]
    if family.text:
        text = cases.small_config(family.text, family.base)
        base = {"model_type": model_type, "text_config": text, "vision_config": family.vision}
        changes = [{"text_config": {**text, **variant}} for variant in family.variants]
    else:
        base = cases.small_config(model_type, family.base)
        changes = [*cases.switches(model_type), *family.variants]
    base["architectures"] = [first]
    if first_only:
        return [(base, {})]
    found = [(base, {}), *(({**base, **change}, {}) for change in changes + heads)]
    found += [(base, {"lora": lora}) for lora in adapters(base)]
    for change, images in family.images:
        found.append(({**base, **change}, {"images": images}))
    if family.text and family.images:
        config, options = found[-1]
        found += [(config, {**options, "lora": lora}) for lora in tower_adapters(config)]
    if not family.text:
        found.append(({**cases.default_config(model_type, family.base), "architectures": [first]}, {"real": False}))
    return found


def linear_modules(config):
    model = build(config, real=False, lora=None)
    return [name for name, module in model.named_modules() if isinstance(module, (torch.nn.Linear, Conv1D))]


def tower_adapters(config):
    """LoRA on every module outside the text model, and on the last of them."""
    names = [name for name in linear_modules(config) if not any(word in name for word in ("language", "head", "text"))]
    last = [name for name in names if "deepstack" not in name][-1:]
    return [{"r": 3, "target_modules": targets} for targets in (names, last)]


def adapters(config):
    """LoRA on everything, on one kind of module, and on some modules by their whole names."""
    # Modules that text does not reach, or that PEFT cannot adapt.
    idle = ("visual", "vision", "projector", "contact_head", "router", "mixer.out_proj")
    names = [name for name in linear_modules(config) if not any(word in name for word in idle)]
    draw = random.Random(config["model_type"])
    some = sorted(draw.sample(names, min(6, len(names))))
    if "vision_config" in config:
        return [{"r": 3, "target_modules": some}]
    kind = some[-2].rpartition(".")[2]
    # Where experts are stacked, PEFT takes these two only together.
    kinds = ["gate_proj", "up_proj"] if kind in ("gate_proj", "up_proj") else [kind]
    return [{"r": 3, "target_modules": targets} for targets in ("all-linear", kinds, some)]


def count_case(config, real=True, **options):
    parsed, name = parse(config), config["architectures"][0]
    record = {"batch": options.get("images", {}).get("batch", BATCH), "seq_len": SEQ_LEN}
    if getattr(transformers, name).main_input_name == "pixel_values":
        del record["seq_len"]
    elif config["model_type"] == "whisper" and not name.endswith("ForCausalLM"):
        record["seq_len"] = parsed.max_source_positions
    one_sided = ("EncoderModel", "TokenClassification", "AudioClassification", "ForCausalLM")
    if parsed.is_encoder_decoder and not name.endswith(one_sided):
        record["decoder_seq_len"] = DECODER_SEQ_LEN
    record |= options
    counted = count(config, real=real, **record)
    if config["model_type"].startswith("deberta"):
        # It projects its relative positions once a pass. What a second batch adds is without them.
        doubled = count(config, real=real, **{**record, "batch": 2 * record["batch"]})
        for part in ("forward", "train"):
            counted[part] = {kind: doubled[part][kind] - flops for kind, flops in counted[part].items()}
    return {**record, **counted}


def difference(config, base):
    changes = {key: value for key, value in config.items() if key not in base or base[key] != value}
    dropped = sorted(set(base) - set(config))
    return {**changes, "-": dropped} if dropped else changes


def count_family(model_type, first_only=False):
    """The lines of a family's file. Each config after the first is stored as its difference from the first."""
    lines = []
    for config, options in variants(model_type, first_only):
        try:
            record = count_case(config, **options)
            record["saved"] = json.loads(parse(config).to_json_string())
        except Exception as error:
            if not lines:
                raise
            # Not every setting of a class makes a model that runs. The file says which do not.
            record = {**options, "fails": type(error).__name__}
            print(f"  {difference(config, lines[0]['written'])} {options}: {str(error)[:100]!r}", file=sys.stderr)
        line = {"written": config, **record}
        for form in ("written", "saved"):
            if lines and form in line:
                line[form] = difference(line[form], lines[0][form])
        lines.append(line)
    return lines


def count_record(record):
    """A record of expected.json, counted again. The large models run on the meta device."""
    config = read_json(DATA / record["config"])
    if config["model_type"] in ("nv_esm", "codonfm"):
        config.update(TWIN)
    options = {key: record[key] for key in ("batch", "seq_len", "decoder_seq_len", "lora") if key in record}
    return {**record, **count(config, real="attention_visible" in record["forward"], **options)}


def quieten():
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    torch.set_num_threads(1)


def main(names):
    quieten()
    records = read_json(DATA / "expected.json")
    if unknown := set(names) - set(cases.FAMILIES) - {record["name"] for record in records}:
        sys.exit(f"neither a family of cases.py nor a record of expected.json: {', '.join(sorted(unknown))}")
    for model_type in cases.FAMILIES:
        if model_type in names or not names:
            print(model_type, file=sys.stderr)
            lines = [json.dumps(line, separators=(",", ":")) + "\n" for line in count_family(model_type)]
            family_path(model_type).write_text("".join(lines))
    records = [count_record(record) if record["name"] in names or not names else record for record in records]
    (DATA / "expected.json").write_text("[\n" + ",\n".join(map(json.dumps, records)) + "\n]\n")


if __name__ == "__main__":
    main(sys.argv[1:])
