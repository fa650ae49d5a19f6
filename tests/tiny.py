"""Tiny random Llama checkpoints, saved by transformers. No size in them fits a tile."""

import json
import shutil

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

try:
    from specfast._native import instruction_sets
except ImportError:  # a plain checkout, as `pytest -m gpu` takes; the CPU's own tests then fail
    INSTRUCTION_SETS = ["portable"]
else:
    INSTRUCTION_SETS = instruction_sets()

BOS, EOS = 1, 2
SPECIAL = ["<unk>", "<s>", "</s>"]
TEMPLATE = (
    "<s>{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}[{{ speaker or 'assistant' }}]{% endif %}"
)
SHAPE = {
    "vocab_size": 267,
    "hidden_size": 78,
    "intermediate_size": 139,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 320,
}


def _wrap(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", BOS)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=TEMPLATE,
    )


def byte_tokenizer():
    """As Llama 3's works. A token is a byte, so CJK and emoji take several."""
    tokens = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + ["aä"]  # "a" and a lead byte
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, [("a", "ä")]))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _wrap(tokenizer)


def piece_tokenizer():
    """As Llama 2's works: a mark for the space, which is dropped at the start, and byte fallback."""
    tokens = SPECIAL + [f"<0x{byte:02X}>" for byte in range(256)] + ["▁", "a", "b", "▁a"]
    vocabulary = {token: i for i, token in enumerate(tokens)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [("▁", "a")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return _wrap(tokenizer)


def save_model(folder, seed=0, tokenizer=byte_tokenizer, dtype=torch.float32, shard="1GB", **config):
    torch.manual_seed(seed)
    model = LlamaForCausalLM(LlamaConfig(**{**SHAPE, **config}))
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.normal_(1 if "norm" in name else 0, 0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard)
    if tokenizer:
        tokenizer().save_pretrained(folder)
    return folder


def variant(source, folder, tensors=None, **config):
    """A copy with other config keys, whose dict of tensors the function `tensors` has changed."""
    shutil.copytree(source, folder)
    path = folder / "config.json"
    path.write_text(json.dumps({**json.loads(path.read_text()), **config}))
    if tensors:
        stored = load_file(source / "model.safetensors")
        tensors(stored)
        save_file(stored, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def blur(tensors):
    """Makes a draft model that is often right, and often not."""
    generator = torch.Generator().manual_seed(1)
    for name, tensor in tensors.items():
        tensors[name] = tensor + 0.012 * torch.randn(tensor.shape, generator=generator)


def resize(vocabulary):
    def change(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = torch.cat([tensors[name], 3 * tensors[name]])[:vocabulary].clone()

    return change


def pools(engine):
    return [model.pool for model in engine._scheduler.models if model]


def pages_in_use(engine):
    return sum(pool.cache.keys.shape[2] - len(pool.free_pages()) for pool in pools(engine))


def outcome(result):
    """All that speculation must not change."""
    return result.token_ids, result.text, result.logprobs, result.finish_reason
