"""GGUF files."""

import math
import random
import re
from contextlib import suppress

import numpy as np
import pytest
import tokenizers
import torch
from torch.testing import assert_close
from transformers import GemmaTokenizer, GPT2Tokenizer, Qwen2Tokenizer, Qwen3_5Tokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter

from specfast import CapacityError, Engine, ModelError
from specfast.backends.formats import INT4, INT8
from specfast.checkpoint.shards import read_tensors
from specfast.checkpoint.tensors import text_model
from specfast.models.families import read_config
from specfast.models.opening import open_model
from specfast.text.gguf_tokenizer import gguf_tokenizer
from specfast.text.tokenizer_files import load_tokenizer
from tests import tiny
from tests.checkpoint.ggufs import SHAPE, convert, gguf, rewrite
from tests.checkpoint.test_converted import FOLDER as CONVERTED
from tests.checkpoint.test_quantized import assert_as_wide, assert_shards_hold_their_values
from tests.engine.test_hybrid import assert_trees_are_exact
from tests.models.test_decoder import scores, transformers_scores

FAMILIES = {
    **{"qwen2": {}, "qwen3": {}, "smollm3": {"num_hidden_layers": 4}, "phi3": {"sliding_window": 21}},
    "gemma3_text": {"num_hidden_layers": 6, "sliding_window": 21, "query_pre_attn_scalar": 64},
    "granite": tiny.MULTIPLIERS,
    "granitemoe": {"num_local_experts": 3, **tiny.MULTIPLIERS},
    "olmo2": {},
    "mixtral": {"num_local_experts": 3},
    "qwen3_moe": {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 96,
        "norm_topk_prob": True,
    },
}
CHAT = [{"role": "user", "content": "a </s> é 中"}]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("source") / "model", attention_bias=True, **SHAPE)


@pytest.fixture(scope="module")
def q8(source):
    return convert(source, source.parent / "files" / "m-Q8_0.gguf", "Q8_0")[0]


@pytest.mark.parametrize("kind", ["F16", "BF16", "Q8_0", "Q4_0", "Q4_1", "Q4_K"])
def test_these_types_keep_their_values(source, tmp_path, kind):
    path, wide = convert(source, tmp_path / f"{kind}.gguf", kind)
    weights = assert_as_wide(path, wide)
    assert weights.head.format == weights.layers[
        0
    ].mlp.up.format and weights.head.format.imported == kind.startswith("Q")


def test_a_mixture_of_types(source, tmp_path):
    others = {"v_proj": "Q6_K", "lm_head": "Q5_0", "0.mlp.down": "Q6_K"}
    weights = assert_as_wide(*(made := convert(source, tmp_path / "mixed.gguf", "Q4_K", others)))
    assert weights.layers[0].mixer.qkv.format.scheme == "nested"
    assert (
        weights.layers[0].mixer.qkv.rest.format
        == weights.head.format
        == weights.layers[0].mlp.down.format
        == INT8
    )
    smaller = tiny.core(made[0], quantize="int4", device="cpu").target.decoder.weights
    assert (smaller.layers[0].mlp.down.format, smaller.layers[1].mlp.down.format.scheme) == (INT4, "nested")
    path, _ = convert(source, tmp_path / "two.gguf", "Q2_K")
    assert tiny.core(path, device="cpu").target.decoder.weights.layers[0].mlp.up.format == INT4


@pytest.mark.parametrize("kind", ["Q4_0", "Q4_K"])
def test_ranks_share_the_codes(tmp_path, kind):
    path, _ = convert(tiny.save_model(tmp_path / "model", **SHAPE), tmp_path / "m.gguf", kind)
    assert_shards_hold_their_values(path, tiny.exact_backend(), 4)


@pytest.mark.parametrize("family", FAMILIES)
def test_other_families(tmp_path, family):
    more = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, **FAMILIES[family]}
    model = tiny.save_model(tmp_path / "model", family=family, tie_word_embeddings=True, **SHAPE, **more)
    weights = assert_as_wide(*convert(model, tmp_path / "m.gguf", "Q8_0"))
    assert weights.head is weights.embedding


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_projections_that_the_converter_has_fused(tmp_path, family):
    more = FAMILIES.get(family, {"attention_bias": True})
    model = tiny.save_model(tmp_path / "model", family=family, **SHAPE, **more)
    assert_as_wide(*convert(model, tmp_path / "m.gguf", "Q8_0", fuse=True))


def qwen3_5(folder, family="qwen3.5", value_dim=64):
    widths = {"num_experts": 3, "moe_intermediate_size": 256, "shared_expert_intermediate_size": 256}
    own = {"linear_num_key_heads": 2, "linear_value_head_dim": value_dim, "partial_rotary_factor": 0.25}
    return tiny.save_with_mtp(
        folder, **tiny.RECURRENT[family] | SHAPE | own | (widths if "moe" in family else {})
    )[0]


@pytest.mark.parametrize(
    ("family", "kind", "fuse"),
    [
        ("qwen3.5", "Q4_K", True),
        ("qwen3.5", "Q6_K", False),
        ("qwen3.5-moe", "Q8_0", False),
        ("qwen3.5-moe", "BF16", True),
    ],
)
def test_qwen3_5_and_its_mtp_layer(tmp_path, family, kind, fuse):
    path, wide = convert(qwen3_5(tmp_path, family), tmp_path / "m.gguf", kind, fuse=fuse)
    own, original = open_model(path).tensors, text_model(read_tensors(open_model(wide)))
    assert own.keys() == original.keys()
    for name in own:
        assert_close(own[name][:].float(), original[name][:])
    assert_close(scores(path, dtype="float32"), transformers_scores(wide), rtol=0, atol=2e-4)
    engine = tiny.core(path, device="cpu")
    assert engine.drafter_name == "mtp"
    assert_trees_are_exact(engine)
    mixer = engine.target.decoder.weights.layers[0].mixer
    assert mixer.out.format == mixer.qkv.format and not mixer.qkv.rest
    assert (mixer.out.format.bits, mixer.out.format.imported) == {
        "Q4_K": (4, True),
        "Q6_K": (8, False),
        "Q8_0": (8, True),
        "BF16": (16, False),
    }[kind]
    if kind == "Q4_K":
        assert_shards_hold_their_values(path, tiny.exact_backend(), 2)


def test_value_heads_that_share_their_scales_are_decoded(tmp_path, caplog):
    path, wide = convert(qwen3_5(tmp_path, value_dim=16), tmp_path / "m.gguf", "Q8_0")
    assert_close(scores(path, dtype="float32"), transformers_scores(wide), rtol=0, atol=2e-4)
    assert "2 matrices of" in caplog.text


@pytest.mark.parametrize(
    "wrong",
    [{"ssm.group_count": 3}, {"ssm.state_size": 24}, {"ssm.inner_size": 9999}, {"ssm.time_step_rank": 1}],
)
def test_recurrent_sizes_that_do_not_fit_are_named(tmp_path, wrong):
    metadata = {f"qwen35.{key}": value for key, value in wrong.items()}
    with pytest.raises(ModelError, match="has the shape"):
        Engine(convert(qwen3_5(tmp_path), tmp_path / "m.gguf", "F16", metadata=metadata, fuse=True)[0])


def llama_3_tokenizer():
    """Has the rules with which transformers converts Llama 3's tiktoken file, and no vocabulary."""
    converter = TikTokenConverter()
    converter.tokenizer = lambda: tokenizers.Tokenizer(tokenizers.models.BPE())
    return converter.converted()


@pytest.mark.parametrize(
    ("name", "original"),
    [
        ("gpt-2", lambda: GPT2Tokenizer().backend_tokenizer),
        ("llama-bpe", llama_3_tokenizer),
        ("qwen2", lambda: Qwen2Tokenizer().backend_tokenizer),
        ("qwen35", lambda: Qwen3_5Tokenizer().backend_tokenizer),
    ],
)
def test_texts_are_split_as_by_the_original_tokenizer(source, tmp_path, name, original):
    path, _ = convert(source, tmp_path / "m.gguf", "F16", metadata={"tokenizer.ggml.pre": name})

    def words(tokenizer, text):
        if tokenizer.normalizer:
            text = tokenizer.normalizer.normalize_str(text)
        return tokenizer.pre_tokenizer.pre_tokenize_str(text)

    converted = gguf_tokenizer(open_model(path)).backend
    pieces = [
        "It",
        "'s",
        "'LL",
        "हिन्दी",
        "e",
        "\u0301",
        "!",
        "/",
        "12",
        "٣",
        " ",
        "  ",
        "\t",
        "\r\n",
        "\n",
        "中",
    ]
    text = "".join(random.Random(0).choices(pieces, k=3000))
    assert words(converted, text) == words(original(), text)


def test_rope_scaling(source, tmp_path):
    def frequencies(model):
        return read_config(open_model(model)).layers[0].mixer.rope.frequencies

    llama3 = {"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}
    yarn, trained = {"rope_type": "yarn", "factor": 4.0}, {"original_max_position_embeddings": 64}
    one, other = (
        tiny.variant(source, tmp_path / each["rope_type"], rope_scaling=each | trained)
        for each in (llama3, yarn)
    )
    divisors = {"rope_freqs.weight": (frequencies(source) / frequencies(one)).numpy()}
    keys = {
        f"llama.rope.scaling.{key}": value
        for key, value in (("type", "yarn"), ("factor", 4.0), ("original_context_length", 64))
    }
    assert_close(
        frequencies(convert(source, tmp_path / "a.gguf", "F16", extra=divisors)[0]), frequencies(one)
    )
    assert torch.equal(
        frequencies(convert(source, tmp_path / "b.gguf", "F16", metadata=keys)[0]), frequencies(other)
    )


@pytest.mark.parametrize(
    ("key", "gguf_key", "value", "magnitude"),
    [
        ("attn_factor", "yarn_attn_factor", 1 / (1 + 0.1 * math.log(4)), 1),
        ("attn_factor", "attn_factor", 2.0, 2 * (1 + 0.1 * math.log(4))),
        ("attention_factor", "yarn_attn_factor", 1.25, 1.25),
    ],
)
def test_yarns_magnitude_is_the_same_from_both_formats(source, tmp_path, key, gguf_key, value, magnitude):
    scaling = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64, key: value}
    stored = {"type": "yarn", "factor": 4.0, "original_context_length": 64, gguf_key: value}
    metadata = {f"llama.rope.scaling.{name}": each for name, each in stored.items()}
    folder = tiny.variant(source, tmp_path / "yarn", rope_scaling=scaling)
    for model in (folder, convert(source, tmp_path / "a.gguf", "F16", metadata=metadata)[0]):
        assert read_config(open_model(model)).layers[0].mixer.rope.magnitude == pytest.approx(magnitude)


@pytest.mark.parametrize("spelling", ["<|im_end|>", "<|file_sep|>", "<EOT>"])
def test_an_end_marker_of_the_normal_type_is_one_token_and_ends_an_answer(source, q8, tmp_path, spelling):
    files = open_model(q8)
    tokens, types = files.listed("tokens"), files.listed("token_type")
    tokens[100], types[100] = spelling, gguf.TokenType.NORMAL.value
    metadata = {"tokenizer.ggml.tokens": tokens, "tokenizer.ggml.token_type": types}
    engine = Engine(convert(source, tmp_path / "a.gguf", "F16", metadata=metadata)[0], draft=None)
    result = engine.generate(f"a{spelling}", logit_bias={100: 100})
    assert result.prompt_token_ids[-1] == 100 and (result.token_ids, result.text) == ([100], "")


def test_sampling_defaults_come_from_the_metadata(source, q8, tmp_path):
    metadata = {"general.sampling.temp": 0.6, "general.sampling.top_k": 20, "general.sampling.top_p": 0.95}
    path = convert(source, tmp_path / "a.gguf", "F16", metadata=metadata)[0]
    assert read_config(open_model(path)).sampling == {"temperature": 0.6, "top_k": 20, "top_p": 0.95}
    assert read_config(open_model(q8)).sampling == {}


def test_the_tokenizer_and_the_template_come_from_the_file(source, q8):
    own, original = (Engine(model, device="cpu") for model in (q8, source))
    for prompt in (CHAT, "aä 12 </s>"):
        assert (
            own.generate(prompt, max_new_tokens=1).prompt_token_ids
            == original.generate(prompt, max_new_tokens=1).prompt_token_ids
        )
    assert own.generate("a", logit_bias={tiny.EOS: 99}).token_ids == [tiny.EOS]
    assert own.generate("a", choices=["中文"]).text == "中文"
    assert type(tiny.core(source, draft=q8, device="cpu").speculator).__name__ == "DraftModel"


def test_lists_are_read_as_the_package_reads_them(source, tmp_path):
    lists = {
        "a.texts": ["", "é中", "a" * 300],
        "a.numbers": [0.5, -1.0],
        "a.flags": [True, False],
        "a.nested": [[1], [2]],
    }
    path, _ = convert(source, tmp_path / "lists.gguf", "F16", metadata=lists)
    fields = gguf.GGUFReader(path).fields
    expected = {key: field.contents() for key, field in fields.items() if not key.startswith("GGUF.")}
    assert open_model(path).metadata.values == expected | lists  # The package flattens a nested list.


def test_a_sentencepiece_tokenizer(source, tmp_path):
    original = tiny.piece_tokenizer()
    tokens = original.convert_ids_to_tokens(range(len(original)))
    keys = {
        "model": "llama",
        "tokens": tokens,
        "token_type": [2, 3, 3] + [6] * 256 + [1] * 4,
        "scores": [0.0] * len(tokens),
    }
    path, _ = convert(
        source, tmp_path / "pieces.gguf", "F16", metadata={f"tokenizer.ggml.{key}": keys[key] for key in keys}
    )
    tokenizer, text = load_tokenizer(open_model(path)), " a ab  é\n"
    assert (
        tokenizer.encode(text) == original.encode(text)
        and tokenizer.decode(tokenizer.encode(text)[1:]) == text
    )


def test_the_tokenizer_of_gemma_4(tmp_path):
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<mask>"]
    merges = [("b", "c"), ("a", "b"), ("▁", "ab"), ("\n", "\n"), ("▁", "▁")]
    pieces = ["▁", "a", "b", "c", "\n", *map("".join, merges[::-1])]
    tokens = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *pieces]
    original = GemmaTokenizer(vocab={token: index for index, token in enumerate(tokens)}, merges=merges)
    keys = {
        **{"model": "gemma4", "tokens": tokens, "merges": [" ".join(merge) for merge in merges]},
        **{"token_type": [3] * 5 + [6] * 256 + [1] * len(pieces), "bos_token_id": 2, "add_bos_token": False},
    }
    metadata = {f"tokenizer.ggml.{key}": keys[key] for key in keys}
    tokenizer = gguf_tokenizer(
        open_model(rewrite(CONVERTED / "gemma4-e.gguf", tmp_path / "m.gguf", metadata))
    )
    text = "abc ab   é\n\n\n<eos> a"
    assert tokenizer.encode(text) == [2, *original.encode(text, add_special_tokens=False)]
    assert tokenizer.decode(tokenizer.encode(text)[1:]) == text


@pytest.mark.parametrize(
    ("ends", "other"), [(["<|return|>", "<|call|>"], "<|end|>"), (["<eos>", "<turn|>"], "</s>")]
)
def test_a_marker_that_ends_no_answer_in_its_family(q8, tmp_path, ends, other):
    tokens = open_model(q8).listed("tokens")
    tokens[tiny.EOS], tokens[100], tokens[101] = *ends, other
    path = rewrite(q8, tmp_path / "m.gguf", {"tokenizer.ggml.tokens": tokens})
    assert read_config(open_model(path)).end_tokens == {tiny.EOS, 100}


VISION = {
    "v.patch_embedding.weight": np.ones((2, 3, 2, 2), np.float32),
    "mm.norm.weight": np.ones(2, np.float32),
}


def test_ollamas_gemma_3(tmp_path):
    def scores_with(keys, extra=None):
        metadata = {f"gemma3.{key}": value for key, value in keys.items()}
        path = rewrite(CONVERTED / "gemma3.gguf", tmp_path / f"{len(keys)}.gguf", metadata, extra)
        return Engine(path, draft=None, device="cpu").score(list(range(40)))

    usual = {"rope.freq_base": 500.0, "rope.freq_base_swa": 70.0}
    usual |= {"rope.scaling.type": "linear", "rope.scaling.factor": 8.0}
    ollamas = {
        **dict.fromkeys([*usual, "attention.layer_norm_rms_epsilon"]),
        **{"rope.global.freq_base": 500.0, "rope.local.freq_base": 70.0, "final_logit_softcapping": 30.0},
        **{"vision.block_count": 1, "attention.sliding_window_pattern": [True] * 5 + [False]},
    }
    assert scores_with(ollamas, VISION) == scores_with(usual)


def test_ollamas_qwen3_5(tmp_path):
    source = CONVERTED / "qwen3.5.gguf"
    keys = {"attention.head_count_kv": [0, 0, 0, 2], "attention.recurrent_layers": None}
    metadata = {f"qwen35.{key}": value for key, value in (keys | {"full_attention_interval": None}).items()}
    metadata["tokenizer.ggml.eos_token_ids"] = [7, 8]
    path = rewrite(
        source, tmp_path / "m.gguf", metadata, VISION, lambda name: name.replace("_dt.bias", "_dt")
    )
    assert torch.equal(scores(path), scores(source)) and read_config(open_model(path)).end_tokens >= {7, 8}


def test_an_early_file_of_qwen3_next_has_its_projections_interleaved(tmp_path):
    source = CONVERTED / "qwen3-next.gguf"
    tensors = open_model(source).tensors
    qkv, gates = (tensors[f"model.layers.0.linear_attn.in_proj_{part}.weight"][:] for part in ("qkv", "z"))
    by_head = [part.float().unflatten(0, (2, -1)) for part in (*qkv.split([16, 16, 32]), gates)]
    extra = {"blk.0.ssm_in.weight": torch.cat(by_head, 1).flatten(0, 1).numpy()}
    # The two tensors that it replaces get names that are ignored.
    path = rewrite(
        source,
        tmp_path / "m.gguf",
        None,
        extra,
        lambda name: re.sub(r"blk\.0\.attn_(qkv|gate)", r"v.\1", name),
    )
    assert_close(scores(path, dtype="float32"), scores(source, dtype="float32"), rtol=0, atol=2e-4)


def test_every_way_to_name_a_file(source, q8, tmp_path):
    first, _ = convert(source, tmp_path / "m-Q8_0-split.gguf", "Q8_0", shards=3)
    (tmp_path / "blobs").mkdir()
    for beside in ("mtp-m-Q8_0.gguf", "mmproj-F16.gguf"):
        (tmp_path / beside).touch()
    (tmp_path / "blobs/sha256-0").symlink_to(q8)
    second, expected = tmp_path / first.name.replace("00001", "00002"), Engine(q8).score("some text")
    for name in (q8.parent, f"{q8.parent}:q8_0", tmp_path / "blobs/sha256-0", first, second, tmp_path):
        assert Engine(name).score("some text") == expected
    (tmp_path / "other.gguf").symlink_to(first)
    second.unlink()
    for name, cause in (
        (tmp_path, "several GGUF"),
        (first, "no file .*00002"),
        (tmp_path / "other.gguf", "one of 3 shards"),
        ("gone.gguf", "no file"),
    ):
        with pytest.raises(ModelError, match=cause):
            Engine(name)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"metadata": {"general.type": "adapter"}}, "a GGUF adapter"),
        ({"metadata": {"prism.hadamard.version": 1}}, "weights are rotated"),
        ({"metadata": {"llama.expert_count": 8}}, "lacks the tensor .*block_sparse_moe"),
        ({"metadata": {"tokenizer.ggml.pre": "viking"}}, "pre is 'viking'"),
        ({"metadata": {"tokenizer.ggml.merges": ["no such"]}}, "cannot load the tokenizer"),
        ({"metadata": {"llama.feed_forward_length": 256}}, "has the shape"),
        ({"metadata": {"llama.block_count": "2"}}, "num_hidden_layers"),
        ({"metadata": {"llama.rope.dimension_count": 32}}, "partial_rotary_factor"),
        ({"extra": {"blk.0.attn_sinks.weight": np.ones(4, np.float32)}}, "does not account for"),
        ({"extra": {"blk.0.counts": np.ones(4, np.int16)}}, "blk.0.counts has the type I16"),
    ],
)
def test_what_cannot_load_is_named(source, tmp_path, options, cause):
    with pytest.raises(ModelError, match=cause):
        Engine(convert(source, tmp_path / f"{tmp_path.name}.gguf", "F16", **options)[0])


def test_a_truncated_or_damaged_file_is_named(q8, tmp_path):
    data, rng, path = q8.read_bytes(), random.Random(0), tmp_path / "m.gguf"
    for length in (0, 3, 20, 500, 3000, 6000, len(data) // 2, len(data) - 40):
        path.write_bytes(data[:length])
        with pytest.raises(ModelError, match="truncated or damaged"):
            Engine(path)
    for _ in range(40):  # A damaged header either loads or is refused with a message.
        at = rng.choice([rng.randrange(600), rng.randrange(4000, 6500)])
        path.write_bytes(data[:at] + bytes([rng.randrange(256)]) + data[at + 1 :])
        with suppress(ModelError):
            Engine(path, draft=None, max_context=64)


@pytest.mark.parametrize(
    ("version", "cause"), [(b"\1\0\0\0", "version 1 of GGUF"), (b"\0\0\0\3", "big-endian GGUF")]
)
def test_another_version_of_the_format_is_named(q8, tmp_path, version, cause):
    (path := tmp_path / "m.gguf").write_bytes(b"GGUF" + version + q8.read_bytes()[8:])
    with pytest.raises(ModelError, match=f"{cause} is not supported"):
        Engine(path)


def test_a_file_is_sized_by_its_own_types(source, q8, monkeypatch):
    size = tiny.core(q8, device="cpu").target.decoder.weights.bytes_per_pass
    monkeypatch.setattr("specfast.loader.loader.Loader._free_memory", lambda _: size * 3 // 2)
    assert Engine(q8, device="cpu", max_context=64).generate("a", max_new_tokens=1).token_ids
    with pytest.raises(CapacityError):
        Engine(source, device="cpu", max_context=64)
