"""SpecDec++: the files, and the rule against an eager version."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from transformers import LlamaForCausalLM

from specfast import AcceptanceHead, ModelError, SettingError
from specfast.engine.request import EngineRequest
from tests import tiny
from tests.engine.test_exactness import assert_exact


def save_head(folder, blocks=3, hidden=78, pickled=False, change=None, **config):
    torch.manual_seed(0)
    block = {"linear.weight": torch.randn(hidden, hidden) * 0.05, "linear.bias": torch.randn(hidden) * 0.2}
    tensors = {
        f"model.{i}.{name}": t
        for i in range(blocks if pickled else min(blocks, 1))
        for name, t in block.items()
    }
    tensors |= {
        f"model.{blocks}.weight": torch.randn(2, hidden) * 0.1,
        f"model.{blocks}.bias": torch.tensor([0, 1.5]),
    }
    tensors |= change or {}
    folder.mkdir()
    torch.save(tensors, folder / "pytorch_model.bin") if pickled else save_file(
        tensors, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps({"hidden_size": hidden, "num_layers": blocks, **config}))
    return folder, tensors


def eager_length(model, tensors, blocks, text, threshold, bound, end):
    text, accepted = list(text), []
    for k in range(1, bound[1] + 1):
        out = model(torch.tensor([text]), output_hidden_states=True)
        text.append(int(out.logits[0, -1].argmax()))
        x = out.hidden_states[-1][0, -1]
        for _ in range(blocks):
            x = x + F.silu(F.linear(x, tensors["model.0.linear.weight"], tensors["model.0.linear.bias"]))
        if k >= 2:
            accepted.append(
                F.linear(x, tensors[f"model.{blocks}.weight"], tensors[f"model.{blocks}.bias"]).softmax(0)[1]
            )
        risky = accepted and (
            accepted[-1] < 0.5 if threshold is None else 1 - torch.tensor(accepted).prod() > threshold
        )
        if text[-1] == end or (k >= bound[0] and risky):
            break
    return k


def lengths_follow_the_rule(engine, draft, folder, monkeypatch, blocks, threshold, bound, rounds, **files):
    _, tensors = save_head(folder, blocks, engine.config.hidden, **files)
    found, take = [], EngineRequest.take

    def recording(request, verified, bounds):
        found.append((list(request.tokens), verified.drafted))
        return take(request, verified, bounds)

    monkeypatch.setattr(EngineRequest, "take", recording)
    stream = engine.stream([5, 6], speculate=AcceptanceHead(folder, threshold, bound), ignore_eos=True)
    assert all(next(stream) for _ in range(rounds + 1))
    found = found[1 : rounds + 1]
    model = LlamaForCausalLM.from_pretrained(draft).requires_grad_(False)
    lengths = [drafted for _, drafted in found]
    assert lengths == [
        eager_length(model, tensors, blocks, text, threshold, bound, None) for text, _ in found
    ]
    return lengths


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize(
    ("blocks", "pickled", "threshold", "bound"),
    [(3, False, 0.7, (2, 20)), (3, True, 0.4, (4, 7)), (0, False, 0.3, (1, 9)), (1, True, None, (2, 9))],
)
def test_the_stop_rule(tmp_path, target, draft, monkeypatch, backend, blocks, pickled, threshold, bound):
    engine = tiny.core(target, draft=draft, dtype="float32", device="cpu", backend=backend)
    arguments = tmp_path / "head", monkeypatch, blocks, threshold, bound, 12
    assert len(set(lengths_follow_the_rule(engine, draft, *arguments, pickled=pickled))) > 1


def test_an_end_token_ends_the_draft_whatever_the_bound(tmp_path, target):
    engine = tiny.core(target, draft=target, dtype="float32", device="cpu")
    head, tokens = AcceptanceHead(save_head(tmp_path / "head")[0], 1, (9, 20)), engine.generate("a").token_ids
    assert tokens.index(tokens[3]) == 3
    assert engine.generate("a", speculate=head, stop_token_ids=tokens[3]).stats.drafted == 3


def test_the_output_is_plain_decodings(tmp_path, engine):
    assert min(assert_exact(engine, speculate=[AcceptanceHead(save_head(tmp_path / "head")[0])])) > 50


class Code:
    def __reduce__(self):
        return pytest.fail, ("a pickle was run",)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"specfast_format_version": 2}, "newer specfast"),
        ({"num_layers": 2}, "needs a tensor model.2.weight"),
        ({"num_layers": -1}, "num_layers"),
        ({"hidden_size": 70}, r"shape \[70, 70\]"),
        ({"model_type": "llama"}, "not an acceptance head"),
        ({"change": {"model.3.bias": torch.tensor([0, torch.nan])}}, "finite"),
        ({"change": {"extra": torch.ones(1)}}, "does not account for: extra"),
        ({"pickled": True, "change": {"model.1.linear.bias": torch.ones(78)}}, "blocks are all one"),
        ({"pickled": True, "change": {"extra": Code()}}, "more than tensors"),
    ],
)
def test_bad_files(tmp_path, files, cause):
    with pytest.raises(ModelError, match=cause):
        AcceptanceHead(save_head(tmp_path / "head", **files)[0])


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((None,), "hub id or a folder"),
        (("x", 1.5), "stop_threshold"),
        (("x", 0.5, 3), "a pair"),
        (("x", 0.5, (0, 4)), "lower bound"),
        (("x", 0.5, (5, 4)), "upper bound"),
        (("x", 0.5, (2, 64)), "upper bound"),
    ],
)
def test_bad_arguments(arguments, cause):
    with pytest.raises(SettingError, match=cause):
        AcceptanceHead(*arguments)


def test_a_head_needs_its_draft_model(tmp_path, target, engine):
    head = AcceptanceHead(save_head(tmp_path / "head", hidden=20)[0])
    with pytest.raises(SettingError, match="another draft model: its hidden_size is 20, not 78"):
        engine.generate("a", speculate=head)
    with pytest.raises(SettingError, match="needs the draft model"):
        tiny.core(target, draft="lookup").generate("a", speculate=head)
    assert tiny.pages_in_use(engine) == 0
