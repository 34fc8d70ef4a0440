"""Models of transformers and PEFT, most of which do other work than their config says."""

import peft
import torch
import transformers as tf
from torch import nn

from workloads import Setting, case, ids, train
from workloads.own_models import LENGTHS

SIZES = {"hidden_size": 32, "intermediate_size": 56, "num_hidden_layers": 2, "num_attention_heads": 4}


def llama(**changes):
    return tf.LlamaForCausalLM(tf.LlamaConfig(**{**SIZES, "vocab_size": 128, **changes}))


def language(model, rows=3, length=20):
    return train(model, lambda _: model(input_ids=(x := ids(rows, length)), labels=x).loss)


def padded(model):
    """The independent count runs each document by itself."""

    def loss(step):
        lengths = torch.tensor([LENGTHS[step], 12, 7])
        mask = torch.arange(LENGTHS[step]) < lengths[:, None]
        if Setting.is_counted:
            return sum(model(input_ids=ids(1, length)).logits.mean() for length in lengths)
        return model(input_ids=ids(*mask.shape), attention_mask=mask.long()).logits.mean()

    return train(model, loss)


def adapted(config):
    return peft.get_peft_model(llama(), config)


@case(varies=True)
def padded_llama():
    return padded(llama())


@case(varies=True)
def padded_with_frozen_layers():
    model = llama()
    model.model.embed_tokens.requires_grad_(False)
    model.model.layers[0].requires_grad_(False)
    return padded(model)


@case
def pruned():
    model = llama(num_hidden_layers=4, use_cache=False)
    model.model.layers = model.model.layers[:2]
    return language(model)


@case
def last_logits_only():
    model = llama()
    return train(model, lambda _: model(input_ids=ids(3, 20), logits_to_keep=2).logits.mean())


@case
def body_without_its_head():
    model = llama()
    return train(model, lambda _: model.model(input_ids=ids(3, 20))[0].square().mean())


@case
def body_with_a_head_of_the_scripts():
    model = nn.ModuleDict({"body": tf.BertModel(tf.BertConfig(**SIZES, vocab_size=128)), "head": nn.Linear(32, 90)})
    return train(model.eval(), lambda _: model.head(model.body(ids(3, 20))[0]).square().mean())


@case(varies=True)
def loss_that_wraps_two_towers():
    class Loss(nn.Module):
        def __init__(self):
            super().__init__()
            self.query, self.passage = llama().model, llama(num_hidden_layers=3).model

        def forward(self, pair):
            return (self.query(pair[0])[0].mean(1) @ self.passage(pair[1])[0].mean(1).T).logsumexp(1).mean()

    loss = Loss()
    return train(loss, lambda step: loss((ids(3, 9 + step), ids(3, LENGTHS[step]))))


@case
def reference_with_the_adapter_off():
    model = adapted(peft.LoraConfig(r=4, target_modules="all-linear"))

    def loss(_):
        with torch.no_grad(), model.disable_adapter():
            reference = model(input_ids=(x := ids(3, 20))).logits
        return (model(input_ids=x).logits - reference).mean()

    return train(model, loss)


@case
def lora_on_an_unfrozen_base():
    return language(adapted(peft.LoraConfig(r=4, target_modules=["q_proj"])).requires_grad_(True))


@case
def lokr():
    return language(adapted(peft.LoKrConfig(r=4, target_modules=["q_proj", "up_proj"])))


@case
def prefix_tuning():
    return language(adapted(peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=6)))


@case
def prompt_tuning_with_eager_attention():
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=7)
    return language(peft.get_peft_model(llama(attn_implementation="eager"), config))


@case(varies=True)
def logits_of_completions_of_any_length():
    model = llama()

    def loss(step):
        lengths = range(40 + 10 * step, 50 + 10 * step)
        return sum(model(input_ids=ids(2, 10 + n), logits_to_keep=n).logits.mean() for n in lengths)

    return train(model, loss)


@case(varies=True)
def call_that_is_redirected():
    model = llama()
    model.forward = lambda model, batch: model.lm_head(model.model(input_ids=batch["prompt"])[0])  # as TRL does
    return train(model, lambda step: model(model, {"prompt": ids(3, LENGTHS[step])}).mean())


@case(varies=True)
def generation():
    model = llama(pad_token_id=0)

    def loss(step):
        prompt, more = ids(3, 8), 4 + 3 * step
        text = model.generate(prompt, attention_mask=torch.ones_like(prompt), min_new_tokens=more, max_new_tokens=more)
        return model(input_ids=text, labels=text).loss

    return train(model, loss)


@case
def vit_at_another_size():
    model = tf.ViTForImageClassification(tf.ViTConfig(**SIZES, image_size=16, patch_size=4))
    return train(model, lambda _: model(torch.randn(2, 3, 24, 24), interpolate_pos_encoding=True).logits.mean())


@case(varies=True)
def clip():
    text, vision = {**SIZES, "vocab_size": 128}, {**SIZES, "image_size": 16, "patch_size": 4}
    model = tf.CLIPModel(tf.CLIPConfig(text_config=text, vision_config=vision, projection_dim=16))
    return train(model, lambda step: model(ids(3, LENGTHS[step]), torch.randn(3, 3, 16, 16), return_loss=True).loss)


@case(varies=True)
def speech():
    front = {"conv_dim": (8, 8), "conv_stride": (5, 4), "conv_kernel": (10, 4), "num_conv_pos_embeddings": 8}
    config = tf.Wav2Vec2Config(**SIZES, **front, num_conv_pos_embedding_groups=2)
    model = tf.Wav2Vec2ForCTC(config).eval()
    return train(model, lambda step: model(torch.randn(2, 60 * LENGTHS[step])).logits.square().mean())


@case(varies=True)
def translation_with_a_frozen_encoder():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 56, "num_layers": 2, "num_heads": 4, "decoder_start_token_id": 0}
    model = tf.T5ForConditionalGeneration(tf.T5Config(vocab_size=128, dropout_rate=0.0, **sizes))
    model.encoder.requires_grad_(False)
    return train(model, lambda step: model(input_ids=ids(3, LENGTHS[step]), labels=ids(3, 6 + 4 * step)).loss)


@case(varies=True)
def experts_with_a_frozen_router():
    sizes = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "vocab_size": 128}
    experts = {"experts_implementation": "eager"} if Setting.is_counted else {}  # the counter misses grouped products
    model = tf.MixtralForCausalLM(tf.MixtralConfig(**sizes, **experts))
    for name, weight in model.named_parameters():
        weight.requires_grad_("experts" in name)
    return train(model, lambda step: model(input_ids=(x := ids(3, LENGTHS[step])), labels=x).loss)


@case
def gpt2_with_eager_attention():
    config = tf.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=128, attn_implementation="eager")
    return language(tf.GPT2LMHeadModel(config).eval())
