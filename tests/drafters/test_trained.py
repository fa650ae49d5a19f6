"""EAGLE-3, DSpark, DFlash2 and JetSpec in their authors' layouts, against plain PyTorch."""

from functools import partial

import pytest
import torch

from specfast import AcceptanceHead, ModelError, SettingError, Tree
from tests import tiny
from tests.drafters import eager_dflash, eager_eagle3, oracle
from tests.drafters.test_acceptance_head import save_head
from tests.tiny import outcome

BLOCKS = {
    "DSpark": eager_dflash.DSPARK,
    "DSpark without its head": {**eager_dflash.DSPARK, "markov_rank": 0},
    "DFlash2": eager_dflash.DFLASH2,
    "JetSpec": eager_dflash.JETSPEC,
}
KINDS = ["EAGLE-3", *BLOCKS]
SHORT = oracle.PROMPT[:20]


def save(kind, folder, target):
    """Returns a drafter of this kind, and its oracle."""
    if kind == "EAGLE-3":
        folder = eager_eagle3.save(folder, eagle_aux_hidden_state_layer_ids=[3, 0, 5])
        return folder, eager_eagle3.oracle_of(folder, target, (3, 0, 5))
    eager_dflash.save(folder, target, (3, 0), **BLOCKS[kind])
    return folder, eager_dflash.oracle_of(
        folder, target, *[lambda layer, behind: behind >= 0] * (kind == "JetSpec")
    )


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return oracle.save_target(tmp_path_factory.mktemp("small"))


@pytest.fixture
def opened(small):
    return partial(tiny.core, small, dtype="float32", device="cpu")


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kind", KINDS)
def test_each_nodes_children_are_the_oracles(tmp_path, small, opened, kind, backend):
    folder, expected = save(kind, tmp_path / "drafter", small)
    engine = opened(draft=folder, backend=backend)
    accepted, deepest = oracle.check(engine, expected, Tree(40))
    assert accepted > 1 and deepest > 1
    assert oracle.check(engine, expected, 9, rounds=2)[1] == 8  # It now starts from cached pages.


@pytest.mark.parametrize(
    ("options", "numbers"),
    [
        ({"reduced": False}, (2, 2, 2)),
        ({"hidden": 40, "target_hidden_size": oracle.HIDDEN, "embedding": True}, (2, 2, 2)),
        (
            {
                "architectures": ["LlamaForCausalLMEagle3"],
                "eagle_config": {"eagle_aux_hidden_state_layer_ids": [1, 0, 3]},
            },
            (2, 1, 4),
        ),
        ({"eagle_config": {"eagle_aux_hidden_state_layer_ids": [2, 0, 3]}, "embedding": True}, (2, 0, 3)),
        ({"target_layer_ids": [-1, 1, 3]}, (0, 2, 4)),
    ],
)
def test_the_layouts_of_eagle_3(tmp_path, small, opened, options, numbers):
    folder = eager_eagle3.save(tmp_path / "drafter", **options)
    engine = opened(draft=tiny.pickled(folder, tmp_path / "pickled"))
    assert oracle.check(engine, eager_eagle3.oracle_of(folder, small, numbers), 3, 2, SHORT)[1] == 2


def test_a_rope_base_that_the_trainer_ignored_is_corrected(tmp_path, small, opened, monkeypatch):
    name = "AngelSlim/Qwen3-1.7B_eagle3"
    monkeypatch.chdir(tmp_path)
    (tmp_path / name).parent.mkdir()
    folder = eager_eagle3.save(tmp_path / name, rope_theta=1e6)
    assert oracle.check(opened(draft=name), eager_eagle3.oracle_of(folder, small), 3, 2, SHORT)[1] == 2


def test_the_layout_of_specforges_dspark(tmp_path, small, opened):
    folder, expected = save("DSpark", tmp_path / "drafter", small)
    section = {"attention_mode": "gqa", "confidence_head_alpha": 1.0, "projector_type": "dspark"}
    other = tiny.variant(
        folder, tmp_path / "other", architectures=["DSparkDraftModel"], dflash_config=section
    )
    assert oracle.check(opened(draft=other), expected, 3, 2, SHORT)[1] == 2


@pytest.mark.parametrize("kind", KINDS)
def test_a_batch_drafts_as_each_request_alone_and_changes_no_token(tmp_path, small, kind):
    folder = save(kind, tmp_path / "drafter", small)[0]
    engine = tiny.core(small, draft=folder, device="cpu", cache_tokens=400, prefix_cache=kind != "JetSpec")
    prompts, accepted = (
        [oracle.PROMPT[start:][:length] for start, length in ((0, 33), (0, 48), (7, 1), (2, 70))],
        0,
    )
    for more in ({}, {"temperature": 1.5, "seed": 3, "frequency_penalty": 0.1}):
        run = partial(engine.generate, max_new_tokens=60, ignore_eos=True, **more)
        plain = [*map(outcome, run(prompts, speculate=0))]
        for mode in (4, Tree(20), "auto", "heuristic"):
            together = run(prompts, speculate=mode)  # They outgrow the pool, so one is preempted.
            assert [*map(outcome, together)] == plain
            if mode != "auto":
                alone = [run(prompt, speculate=mode).stats.round_lengths for prompt in prompts]
                assert [each.stats.round_lengths for each in together] == alone
            accepted += sum(each.stats.accepted for each in together)
    full = [9] * (engine.max_context - 3)
    for mode in (63, Tree(63), "auto"):
        assert engine.generate(full, speculate=mode).token_ids == engine.generate(full, speculate=0).token_ids
    assert accepted > 200 and tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize("kind", ["EAGLE-3", "DSpark", "DFlash2"])
def test_rejection_sampling_keeps_the_distribution(tmp_path, small, opened, kind):
    engine = opened(draft=save(kind, tmp_path / "drafter", small)[0])
    settings = {"temperature": 2, "max_new_tokens": 4, "ignore_eos": True, "logit_bias": {3: 6, 4: 6, 5: 6}}
    counts, accepted = torch.zeros(2, oracle.VOCABULARY), 0
    for seed in range(600):
        for row, mode in enumerate((0, 2)):
            result = engine.generate(
                [5], speculate=mode, acceptance="rejection", seed=seed + 999 * row, **settings
            )
            counts[row, result.token_ids[2]] += 1
            accepted += result.stats.accepted
    chi_square = ((counts[0] - counts[1]) ** 2 / counts.sum(0)).nansum()
    assert chi_square < 50 and accepted > 100  # With 23 degrees of freedom, chance gives more once in 1,000.


@pytest.mark.parametrize(
    ("kind", "config", "change", "cause"),
    [
        ("EAGLE-3", {"norm_before_fc": True}, None, "norm_before_fc"),
        ("EAGLE-3", {"num_hidden_layers": 2}, None, "num_hidden_layers"),
        ("EAGLE-3", {"eagle_config": {"use_aux_hidden_state": False}}, None, "use_aux_hidden_state"),
        ("EAGLE-3", {"speculators_model_type": "peagle"}, None, "only EAGLE-3 is supported, not peagle"),
        (
            "EAGLE-3",
            {"architectures": ["EagleLlamaForCausalLM"], "draft_vocab_size": None},
            None,
            "only EAGLE-3",
        ),
        ("EAGLE-3", {"hidden_size": 64}, None, "another target: its hidden_size"),
        ("EAGLE-3", {"eagle_aux_hidden_state_layer_ids": [1, 2, 6]}, None, "layers from 0 to 5"),
        ("EAGLE-3", {}, lambda tensors: tensors.update(mask_hidden=torch.ones(2)), "P-EAGLE"),
        ("EAGLE-3", {}, lambda tensors: tensors.pop("d2t"), "lacks a tensor d2t"),
        ("EAGLE-3", {}, lambda tensors: tensors["d2t"].add_(20), "d2t does not map"),
        ("DSpark", {"markov_head_type": "rnn"}, None, "markov_head_type 'rnn'"),
        ("DSpark", {"dflash_config": {"attention_mode": "mla"}}, None, "attention_mode 'mla'"),
        ("DSpark", {"markov_rank": 4}, None, "markov_w1.weight has the shape"),
        ("DSpark", {"speculators_model_type": "xpress"}, None, "XPress"),
        (
            "DFlash2",
            {"hidden_size": oracle.HIDDEN, "input_embedding_scale": 2},
            None,
            "input_embedding_scale",
        ),
        ("DFlash2", {}, lambda tensors: tensors.pop("layers.1.mlp_conv.base_kernel"), "lacks the tensor"),
        (
            "JetSpec",
            {},
            lambda tensors: tensors.update({"hidden_dim_adapter.proj.weight": torch.ones(2, 2)}),
            "hidden_dim",
        ),
    ],
)
def test_what_would_draft_badly_is_refused_by_name(tmp_path, small, opened, kind, config, change, cause):
    folder = tiny.variant(save(kind, tmp_path / "drafter", small)[0], tmp_path / "other", change, **config)
    with pytest.raises(ModelError, match=cause):
        opened(draft=folder)


def test_another_type_of_speculator_is_refused(tmp_path, small, opened):
    with pytest.raises(ModelError, match="speculators_model_type 'mtp' is not supported"):
        opened(draft=tiny.variant(small, tmp_path / "other", speculators_model_type="mtp"))


def test_eagle_3_takes_no_acceptance_head(tmp_path, small, opened):
    engine = opened(draft=eager_eagle3.save(tmp_path / "drafter"))
    save_head(tmp_path / "head")
    with pytest.raises(SettingError, match="needs the draft model"):
        engine.generate([1], speculate=AcceptanceHead(tmp_path / "head"))
