"""Tiny drafters that the packages `dflash` and `speculators` save and run. `make test-slow` has those."""

import math

import pytest
import torch
from transformers import LlamaConfig, Qwen3Config

from specfast import Tree
from tests import tiny
from tests.drafters import oracle
from tests.drafters.oracle import HIDDEN, LAYERS, VOCABULARY

pytestmark = pytest.mark.slow

LAYER = {
    **{"vocab_size": VOCABULARY, "hidden_size": HIDDEN, "intermediate_size": 50, "rms_norm_eps": 1e-2},
    **{"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "num_hidden_layers": 2},
    "rope_parameters": {"rope_type": "default", "rope_theta": 300.0},
}
SELECTOR = {"conv_kernel_size": 2, "conv_group_size": 8, "selector_rank": 10, "selector_top_k": 16}


def sliding(window):
    return {
        "layer_types": ["sliding_attention", "full_attention"],
        "sliding_window": window,
        "use_sliding_window": True,
    }


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return oracle.save_target(tmp_path_factory.mktemp("small"))


def randomised(model):
    torch.manual_seed(5)
    for name, parameter in model.requires_grad_(False).named_parameters():
        parameter.normal_("norm" in name, 0.02 if name == "fc.weight" else 0.2)
    return model.eval()


def only(tokens, scores):
    return torch.full((VOCABULARY,), -math.inf).index_copy(0, tokens, scores)


def assert_equal_children(small, folder, expected):
    engine = tiny.core(small, draft=folder, dtype="float32", device="cpu")
    accepted, deepest = oracle.check(engine, expected, Tree(40), prompt=oracle.PROMPT[:40])
    assert accepted > 1 and deepest > 1
    return engine


@pytest.mark.parametrize(
    "more", [{}, sliding(9), {**sliding(9), "is_causal": False}], ids=["full", "causal", "window"]
)
@pytest.mark.parametrize("kind", ["DFlashDraftModel", "DFlash2DraftModel"])
def test_the_package_dflash_has_the_same_logits_and_rounds(tmp_path, monkeypatch, small, kind, more):
    import dflash.model

    section = {
        "mask_token_id": 7,
        "target_layer_ids": [3, 0],
        "block_size": 5,
        **(SELECTOR if "2" in kind else {}),
    }
    config = Qwen3Config(**LAYER, **more, num_target_layers=LAYERS, dflash_config=section)
    model, target = randomised(getattr(dflash.model, kind)(config)), oracle.load_target(small)
    model.save_pretrained(tmp_path)

    def expected(text, length):
        outputs = model(
            torch.arange(len(text) + length)[None],
            noise_embedding=target.model.embed_tokens(torch.tensor([text[-1:] + [7] * length])),
            target_hidden=oracle.features(target, text[:-1], (4, 1))[None],
        )[:, 1:]

        def logits(path):
            own = outputs[:, len(path), None]
            if "2" not in kind:
                return target.lm_head(own)[0, 0]
            _, tokens, probabilities = model.propose(own, torch.tensor((text + path)[-1:]), target.lm_head, 1)
            return only(tokens[0, 0], probabilities[0, 0].log())

        return logits

    engine = assert_equal_children(small, tmp_path, expected)
    monkeypatch.setattr(dflash.model, "_cuda_time", lambda: 0)
    theirs = dflash.model.dflash_generate(
        model, target, torch.tensor([[5, 6, 7]]), 150, None, return_stats=True
    )
    ours = engine.generate([5, 6, 7], speculate="block", max_new_tokens=150, ignore_eos=True)
    assert ours.token_ids == theirs.output_ids[0, 3:].tolist()
    assert ours.stats.round_lengths[:-5] == theirs.acceptance_lengths[: len(ours.stats.round_lengths) - 5]
    assert ours.stats.accepted


def speculator(kind, small, folder, layer, reduced, **more):
    """Builds a drafter as the package's trainer does, and saves it."""
    import speculators
    from speculators.proposals.greedy import GreedyTokenProposalConfig

    about = speculators.SpeculatorsConfig(
        algorithm=kind,
        proposal_methods=[GreedyTokenProposalConfig(speculative_tokens=3)],
        default_proposal_method="greedy",
        verifier=speculators.VerifierConfig.from_pretrained(str(small)),
    )
    offsets, known = oracle.reduced_vocabulary()
    layer._attn_implementation, build = "eager", speculators.SpeculatorModel.registry[kind]
    sizes = {"transformer_layer_config": layer, "draft_vocab_size": len(offsets) if reduced else VOCABULARY}
    model = randomised(build(build.config_class(**sizes, speculators_config=about, **more)))
    model.load_vocab_mappings(known, offsets)
    model.load_verifier_weights()
    model.save_pretrained(folder)
    return model


@pytest.mark.parametrize(
    ("kind", "reduced", "layer", "more"),
    [
        ("dflash", False, sliding(99), {}),
        ("dflash", True, sliding(99), {"sliding_window_non_causal": True}),
        ("dflash2", False, sliding(99), SELECTOR),
        ("dspark", False, {}, {"markov_rank": 10}),
        ("dspark", True, {}, {"markov_rank": 10, "sample_from_anchor": False}),
    ],
)
def test_the_package_speculators_has_the_same_blocks(tmp_path, small, kind, reduced, layer, more):
    own = {"block_size": 5, "mask_token_id": 7, "aux_hidden_state_layer_ids": [4, 1], **more}
    model = speculator(kind, small, tmp_path, Qwen3Config(**LAYER, **layer), reduced, **own)
    target = oracle.load_target(small)

    def expected(text, length):
        padded = text + [0] * 5
        ids, anchor = torch.tensor([padded]), torch.arange(len(padded))[None] == len(text) - 1
        states = oracle.features(target, padded, (4, 1))[None]
        outputs, block, *_ = model._backbone_forward(
            states, ids, anchor, states[..., :HIDDEN], 0 * ids, max_anchors=1
        )

        def logits(path):
            row, parent = 5 - length + len(path), torch.tensor([(text + path)[-1:]])
            output, own = outputs[:, row, None], block[:, row, None]
            if kind == "dflash2":
                return only(*(each[0, 0] for each in model.candidate_selector.select(own, output, parent)))
            if kind == "dspark":
                own = own + model.markov_head.block_bias(prev_token_ids=parent, hidden_states=output)
            return oracle.in_targets_ids(own[0, 0], model.d2t)

        return logits

    assert_equal_children(small, tmp_path, expected)


@pytest.mark.parametrize(
    ("family", "reduced", "more"),
    [
        (LlamaConfig, True, {"norm_before_residual": True}),
        (Qwen3Config, False, {"norm_output": True, "fc_norm": True}),
    ],
)
def test_the_package_speculators_has_the_same_eagle_3(tmp_path, small, family, reduced, more):
    layer, target = family(**{**LAYER, "num_hidden_layers": 1}), oracle.load_target(small)
    model = speculator(
        "eagle3", small, tmp_path, layer, reduced, eagle_aux_hidden_state_layer_ids=[3, 0, 5], **more
    )
    steps = []
    model.lm_head.register_forward_hook(lambda module, inputs, output: steps.append(output))

    def expected(text, length):
        def logits(path):
            """Its training pass drafts from each position along the given tokens, a step for each depth."""
            ids = torch.tensor([text[1:] + path])
            states = oracle.features(target, (text + path)[:-1], (3, 0, 5))[None]
            with torch.compiler.set_stance("force_eager"):
                model(states, ids, 0 * ids, ttt_steps=len(path) + 1)
            return oracle.in_targets_ids(steps[-1][0, len(text) - 2], model.d2t)

        return logits

    assert_equal_children(small, tmp_path, expected)
