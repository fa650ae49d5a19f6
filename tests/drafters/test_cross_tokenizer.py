"""Drafting through text, with a model that has another tokenizer."""

import random
import string
from functools import partial

import numpy as np
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from specfast import AcceptanceHead, SettingError, Tree
from specfast.backends.trees import TREE
from specfast.drafters.host_trees import Bounds, TreeTranslator
from specfast.text.retokenizer import Retokenizer, TokenSet
from tests import tiny
from tests.drafters.test_acceptance_head import save_head
from tests.engine.test_exactness import assert_exact
from tests.text.helpers import ours
from tests.tiny import outcome

TEMPLATE = (
    "{% for m in messages %}<turn>{{ m.content }}<end>{% endfor %}{{ '<turn>' * add_generation_prompt }}"
)
TEXTS = ["abc ab a", " a\n\n b ", "中文 and 🙂🚲!", "aä\x00é"]


def merging_tokenizer():
    """Has other special tokens than the target's, and tokens that straddle two or three of its."""
    merges = [("a", "b"), ("ab", "c"), ("b", "a"), (".", "Ċ"), ("ä", "¸")]  # noqa: RUF001 - the start of 中
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet()) + ["".join(pair) for pair in merges]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(["<turn>", "<end>"])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>", chat_template=TEMPLATE)


TOKENIZERS = [tiny.byte_tokenizer, tiny.piece_tokenizer, merging_tokenizer]


def renumbered(target, folder):
    """Returns the same model with its ordinary tokens in reverse order, so that it is always right."""
    order = [0, 1, 2, *range(259, 2, -1), *range(260, 267)]

    def reorder(tensors):
        for name in ("model.embed_tokens.weight", "lm_head.weight"):
            tensors[name] = tensors[name][order].clone()

    tiny.variant(target, folder, reorder)
    stored = Tokenizer.from_file(str(folder / "tokenizer.json"))
    stored.model = models.BPE(
        {stored.id_to_token(old): new for new, old in enumerate(order[:260])}, [("a", "ä")]
    )
    stored.save(str(folder / "tokenizer.json"))
    return folder


def letters(engine, which=string.ascii_lowercase):
    """Returns a logit_bias under which the target writes only these."""
    return dict.fromkeys(map(engine.text_tokenizer.token_to_id, which), 50.0)


def token_set(make):
    return TokenSet(ours(make()), 267, [])


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("merging"), 7, merging_tokenizer, eos_token_id=262)


@pytest.mark.parametrize("source", TOKENIZERS)
@pytest.mark.parametrize("destination", TOKENIZERS)
def test_a_text_is_cut_alike_whole_and_token_by_token(source, destination):
    source, destination, rng = token_set(source), token_set(destination), random.Random(0)
    retokenizer = Retokenizer(source, destination)
    for text in [*TEXTS, *("".join(rng.choices("abc .\n中🙂", k=12)) for _ in range(20))]:
        tokens, path = source.encode(text.encode()), ()
        for count, token in enumerate(tokens, start=1):
            path = retokenizer.extended(path, token)
            so_far = b"".join(map(source.vocabulary.bytes_of, tokens[:count]))
            assert b"".join(map(destination.vocabulary.bytes_of, path)) == so_far
        assert so_far == text.encode() and list(path) == list(
            retokenizer.convert(tokens)
        ) == destination.encode(so_far)


def test_special_tokens_go_by_their_spelling_or_by_ending_the_text():
    plain, pieces, merges = map(token_set, TOKENIZERS)
    a = plain.find("a")
    assert Retokenizer(plain, pieces).convert([tiny.BOS, a, tiny.EOS, 266]) == (
        tiny.BOS,
        pieces.find("a"),
        tiny.EOS,
    )
    assert Retokenizer(plain, merges).convert([tiny.BOS, a, tiny.EOS]) == (
        merges.find("a"),
        merges.find("<end>"),
    )


def test_a_token_that_straddles_two_nodes_becomes_their_sibling():
    drafter, target = token_set(tiny.byte_tokenizer), token_set(merging_tokenizer)
    translator, tree = (
        TreeTranslator(Retokenizer(drafter, target), Retokenizer(target, drafter)),
        np.zeros(1, TREE)[0],
    )
    nodes = [("a", 1, 0b1), (".", 0.9, 0b11), ("Ċ", 0.6, 0b111), ("x", 0.4, 0b1111), ("y", 0.2, 0b10011)]
    for index, (piece, probability, ancestors) in enumerate(nodes):
        tree["tokens"][index], tree["probabilities"][index], tree["ancestors"][index] = (
            drafter.find(piece),
            probability,
            ancestors,
        )
    tree["size"], tree["selected"] = 5, 4
    translator.translate(tree, 0, Bounds(9, 9, 0.25 * np.arange(64)))
    assert list(map(target.tokenizer.id_to_token, tree["tokens"][1:5].tolist())) == [".Ċ", "x", ".", "y"]
    assert tree["probabilities"][:6] == pytest.approx([1, 0.6, 0.4, 0.3, 0.2, 0])
    assert tree["ancestors"][:5].tolist() == [0b1, 0b11, 0b111, 0b1001, 0b11001] and tree["selected"] == 3


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("settings", [{}, {"temperature": 2, "top_k": 20, "frequency_penalty": 1, "seed": 1}])
def test_the_same_model_under_other_ids_is_always_right(tmp_path, target, backend, settings):
    """So it has the target's noise, bias and penalties, and its cache holds what it should."""
    engine = tiny.core(
        target, draft=renumbered(target, tmp_path / "twin"), dtype="float32", device="cpu", backend=backend
    )
    for prompt in ("hello", [{"role": "user", "content": "中文"}]):
        stats = engine.generate(
            prompt, max_new_tokens=54, speculate=4, logit_bias=letters(engine), **settings
        ).stats
        assert stats.round_lengths == [5] * 10 + [3] and stats.accepted_by == {engine.drafter_name: 42}


@pytest.mark.parametrize("own", [tiny.piece_tokenizer, merging_tokenizer])
def test_the_output_is_plain_decodings(tmp_path, target, own):
    other = tiny.save_model(tmp_path / "other", 7, own)
    for model, draft in ((target, other), (other, target)):
        assert min(assert_exact(tiny.core(model, draft=draft, device="cpu"), length=30)) > 0


def test_the_rejection_rule_gives_the_same_tokens_too(target, merging):
    run = partial(
        tiny.core(target, draft=merging, device="cpu").generate, "a", temperature=1, seed=0, ignore_eos=True
    )
    assert outcome(fast := run(acceptance="rejection")) == outcome(run(speculate=0)) and fast.stats.drafted


@pytest.mark.parametrize("speculate", [3, Tree(12)])
@pytest.mark.parametrize("merges_in", ["target", "drafter"])
def test_it_ranks_as_if_it_had_read_the_text_at_once(target, merging, monkeypatch, merges_in, speculate):
    """Tokens that straddle make it take entries back, in cached pages too. It still reads only a few rows."""
    model, draft = (merging, target) if merges_in == "target" else (target, merging)
    engine, alone = (
        tiny.core(model, draft=draft, dtype="float32", device="cpu"),
        tiny.core(draft, draft=None, dtype="float32", device="cpu", prefix_cache=False),
    )
    passes, run = [], engine.speculator.run

    def recording(inputs):
        tokens, rows = list(inputs[0].tokens), inputs[0].stop + 1 - inputs[0].block_table.num_computed
        found = run(inputs)
        passes.append((tokens, rows, engine.speculator.decoder.logits[0].clone()))
        return found

    monkeypatch.setattr(engine.speculator, "run", recording)
    bias = letters(engine, ["a", "b", "c", *["ab", "abc"] * (merges_in == "target")])
    for seed in (0, 0, 1):
        result = engine.generate(
            "cabab", speculate=speculate, logit_bias=bias, temperature=2, seed=seed, max_new_tokens=70
        )
        assert result.stats.accepted > 10
        assert ("cabab" + result.text).startswith(
            alone.text_tokenizer.decode(passes[-1][0], skip_special_tokens=True)
        )
    for tokens, rows, logits in passes:
        assert rows < 20 and tokens == alone.text_tokenizer.encode(
            alone.text_tokenizer.decode(tokens, skip_special_tokens=True)
        )
        alone.generate(tokens, max_new_tokens=1)
        assert torch.equal(logits, alone.target.decoder.logits[0])


def test_a_chat_comes_in_the_drafters_own_template(target, merging):
    engine = tiny.core(target, draft=merging, device="cpu")
    tokenizer, chat = merging_tokenizer(), [{"role": "user", "content": "abc"}]
    for prompt, text in ((chat, "<turn>abc<end><turn>"), ("abc</s>", "abc<end>")):
        ids = engine.factory.encode(prompt, engine.check_settings({}))
        assert engine.speculator.own_prompt(ids) == tokenizer.encode(text)
    with_tools = engine.check_settings({"chat_template_kwargs": {"tools": [{"name": "f"}]}})
    assert engine.speculator.own_prompt(engine.factory.encode(chat, with_tools)) == tokenizer.encode(
        "[user]abc[assistant]"
    )
    assert type(engine.generate(chat, max_new_tokens=2).prompt_token_ids) is list


def test_a_text_that_takes_it_far_more_tokens_still_fits_its_pool(target, merging):
    engine = tiny.core(merging, draft=target, device="cpu", cache_tokens=500, max_context=200)
    settings = {"logit_bias": letters(engine, ["abc"]), "max_new_tokens": 60}
    prompts = ["abc" * count for count in (130, 3, 90, 40)]
    plain = [*map(outcome, engine.generate(prompts, speculate=0, **settings))]
    for speculate in (5, Tree(63), "auto"):
        assert [*map(outcome, engine.generate(prompts, speculate=speculate, **settings))] == plain
    assert tiny.pages_in_use(engine) == 0


def test_it_takes_no_acceptance_head(tmp_path, target, merging):
    save_head(tmp_path / "head")
    with pytest.raises(SettingError, match="with the target's tokenizer"):
        tiny.core(target, draft=merging).generate("a", speculate=AcceptanceHead(tmp_path / "head"))


def test_it_leaves_the_memory_to_the_targets_context(tmp_path, target, merging, monkeypatch):
    monkeypatch.setattr("specfast.utils.machine.free_memory", lambda _: 480 << 20)
    long = tiny.variant(target, tmp_path / "long", max_position_embeddings=10**6)
    alone, drafted = (
        tiny.core(long, draft=draft, device="cpu", max_batch=2) for draft in ("lookup", merging)
    )
    assert 0.95 * alone.max_context < drafted.max_context < alone.max_context < 10**6
    assert drafted.speculator.pool.size == (2 * 2048 + 64) // 16
