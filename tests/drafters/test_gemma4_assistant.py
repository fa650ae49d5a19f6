"""Gemma 4's assistant, against transformers' own."""

import json
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specfast import Engine, ModelError, Tree
from specfast.backends.trees import TREE
from specfast.checkpoint.gguf.search import find_gguf, mtp_file
from specfast.drafters import catalog
from specfast.drafters.auto import choose_drafter
from specfast.loader.loader import Loader
from specfast.models.families import read_config
from specfast.models.opening import open_model
from specfast.settings import EngineArgs
from tests import tiny
from tests.drafters import oracle
from tests.models.test_gemma4 import attended_rows
from tests.tiny import outcome

WIDTH, CLUSTERS = 32, 4
TARGETS = {
    "E": tiny.FAMILIES["gemma4-e"] | {"vocab_size_per_layer_input": oracle.VOCABULARY},
    # The assistant reads the later of its two layers of each type.
    "experts": tiny.FAMILIES["gemma4-moe"]
    | {"num_hidden_layers": 4, "layer_types": 2 * ["sliding_attention", "full_attention"]}
    | {"moe_intermediate_size": 36},
}
SHARED = "vocab_size", "head_dim", "num_attention_heads", "num_key_value_heads", "sliding_window"
GLOBAL = "global_head_dim", "attention_k_eq_v", "num_global_key_value_heads"


def save_assistant(folder, target, model_type="gemma4_assistant", **more):
    """`target` has the arguments that its model was saved with."""
    text = {key: target[key] for key in (*SHARED, *GLOBAL) if key in target} | {
        "hidden_size": WIDTH,
        "intermediate_size": 50,
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
        "hidden_size_per_layer_input": 0,
        "vocab_size_per_layer_input": 0,
        "max_position_embeddings": 320,
    }
    config = AutoConfig.for_model(
        model_type, text_config=text, backbone_hidden_size=target["hidden_size"], **more
    )
    torch.manual_seed(5)
    model = AutoModelForCausalLM.from_config(config).requires_grad_(False)
    for name, tensor in model.state_dict().items():
        if "token_ordering" in name:
            tensor.copy_(torch.randperm(len(tensor)))
        else:
            tensor.normal_(1 if "norm" in name or "scalar" in name else 0, 0.2)
    model.save_pretrained(folder)
    return folder


def save_pair(folder, name, **more):
    shape = tiny.SHAPE | TARGETS[name] | {"vocab_size": oracle.VOCABULARY, "hidden_size": oracle.HIDDEN}
    target = tiny.save_model(folder / "target", tokenizer=None, **shape)
    return target, save_assistant(folder / "assistant", shape, **more)


def oracle_of(target_folder, folder):
    """Feeds the assistant as transformers' SinglePositionMultiTokenCandidateGenerator does."""
    target, assistant = map(oracle.load_target, (target_folder, folder))

    def after(text, _):
        found = target(torch.tensor([text[:-1]]), output_hidden_states=True, return_shared_kv_states=True)
        caches = dict(found.shared_kv_states)
        # These are the entries within the window of the last token, which has none itself.
        seen = target.config.sliding_window - 1
        caches["sliding_attention"] = tuple(each[:, :, -seen:] for each in caches["sliding_attention"])

        def logits(path):
            state = found.hidden_states[-1][:, -1:]
            for token in (text[-1], *path):
                inputs = torch.cat([target.get_input_embeddings()(torch.tensor([[token]])), state], -1)
                position = torch.tensor([[len(text) - 1]])
                result = assistant(inputs_embeds=inputs, position_ids=position, shared_kv_states=caches)
                state = result.last_hidden_state
            return result.logits[0, 0]

        return logits

    return after


# With all clusters active, transformers computes every logit, each through the ordering of the tokens.
ORDERED = {"use_ordered_embeddings": True, "num_centroids": CLUSTERS, "centroid_intermediate_top_k": CLUSTERS}


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return save_pair(tmp_path_factory.mktemp("pair"), "E", **ORDERED)


@pytest.mark.parametrize("backend", ["cpu", tiny.slow("reference")])
def test_each_nodes_children_are_those_of_transformers(pair, backend):
    engine = tiny.core(pair[0], draft=pair[1], dtype="float32", device="cpu", backend=backend, max_batch=1)
    assert (
        engine.target.pool.side_pools or backend == "reference"
    )  # The sliding layers give their old pages back.
    accepted, deepest = oracle.check(engine, oracle_of(*pair), Tree(24), 5)
    assert accepted > 1 and deepest > 1
    # The prefix cache has all of this prompt but its last token.
    assert oracle.check(engine, oracle_of(*pair), 4, 2, oracle.PROMPT[:97])[1] == 3


@pytest.mark.parametrize("more", [{"tie_word_embeddings": False}, {"model_type": "gemma4_unified_assistant"}])
def test_the_assistants_of_the_larger_models(tmp_path, more):
    target, folder = save_pair(tmp_path, "experts", **more)
    engine = tiny.core(target, draft=folder, dtype="float32", device="cpu")
    assert oracle.check(engine, oracle_of(target, folder), 3, 2, oracle.PROMPT[:1])[1] == 2


def test_a_file_of_llama_cpps_converter_drafts_from_beside_its_model(tmp_path):
    """It was made as those in checkpoint/converted were. The logits are transformers' on the originals."""
    folder = Path(__file__).parent
    target = shutil.copy(folder.parent / "checkpoint" / "converted" / "gemma4-e.gguf", tmp_path)
    assistant = shutil.copy(folder / "gemma4-e-assistant.gguf", tmp_path / "mtp-gemma4-e.gguf")
    engine = tiny.core(target, dtype="float32", device="cpu")
    assert engine.drafter_name == str(assistant)
    stream = engine.stream(list(range(20, 40)), speculate=2)
    next(stream), next(stream)
    tree = engine.target.trees.state.numpy().view(TREE)[0, 0]
    stream.close()
    assert tree["candidates"][:2, :3].tolist() == [[67, 185, 74], [113, 130, 209]]
    assert tree["logits"][:2, 1:3].ravel() == pytest.approx(
        [-0.66192, -0.73741, -0.48381, -0.67204], abs=3e-4
    )


def test_it_is_found_in_a_folder_of_its_own_and_no_drafter_is_taken_for_the_model(tmp_path):
    (tmp_path / "MTP").mkdir()
    for name in (
        "m-Q8_0",
        "MTP/mtp-m-Q8_0",
        "MTP/mtp-m-BF16",
        "MTP/m-Q8_0-MTP",
        "dflash-m-Q8_0",
        "eagle3-m-Q8_0",
    ):
        (tmp_path / f"{name}.gguf").touch()
    assert find_gguf(f"{tmp_path}:Q8_0", None, {}) == [tmp_path / "m-Q8_0.gguf"]
    assert mtp_file(tmp_path / "m-Q8_0.gguf") == tmp_path / "MTP" / "mtp-m-Q8_0.gguf"


def test_a_prompt_still_skips_the_layers_that_store_nothing(pair, monkeypatch):
    rows = attended_rows(monkeypatch)
    Engine(pair[0], draft=pair[1], backend="reference").generate(
        oracle.PROMPT[:30], speculate=2, max_new_tokens=1
    )
    assert rows == [30, 1, 1, 1]


def test_it_drafts_from_the_pages_of_a_plain_request(pair):
    engine = tiny.core(pair[0], draft=pair[1], dtype="float32", device="cpu")
    prompt = oracle.PROMPT[:40]
    engine.generate(prompt, speculate=0, max_new_tokens=1)
    assert engine.generate(prompt, speculate=2, max_new_tokens=1).stats.cached_prompt_tokens == 32
    assert oracle.check(engine, oracle_of(*pair), 3, 1, prompt)[1] == 2


def test_a_batch_with_preemption_drafts_as_each_request_alone(pair, overlapping):
    engine = tiny.core(pair[0], draft=pair[1], device="cpu", cache_tokens=400, max_batch=3)
    roots, propose = {}, engine.speculator.run

    def recording(inputs):
        """Checks that a text gets the same candidates whenever it recurs."""
        rows = propose(inputs)
        for row, sequence in enumerate(inputs):
            found = engine.target.trees.scores[row].tolist()
            assert roots.setdefault(tuple(sequence.tokens), found) == found
        return rows

    engine.speculator.run = recording
    prompts = [oracle.PROMPT[start:][:length] for start, length in ((0, 33), (7, 1), (2, 70))]
    run = partial(engine.generate, max_new_tokens=70, ignore_eos=True, temperature=1.5, seed=3)
    plain = [*map(outcome, run(prompts, speculate=0))]
    for prompt in prompts:
        run(prompt, speculate=1)
    for mode in (4, Tree(20), "auto"):
        together = run(prompts, speculate=mode)  # They outgrow the pool, so one is preempted.
        assert [*map(outcome, together)] == plain
        assert all(each.stats.accepted for each in together) or mode == "auto"
    full = [9] * (engine.max_context - 3)
    assert (
        run(full, speculate=Tree(63), max_new_tokens=3).token_ids
        == run(full, speculate=0, max_new_tokens=3).token_ids
    )
    assert tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize(
    ("config", "text", "cause"),
    [
        ({"backbone_hidden_size": 64}, {}, "another target: its backbone_hidden_size is 64"),
        ({}, {"num_key_value_heads": 3}, "another target: its KV heads"),
        ({}, {"enable_moe_block": True}, "enable_moe_block"),
    ],
)
def test_another_models_assistant_is_refused(tmp_path, pair, config, text, cause):
    stored = json.loads((pair[1] / "config.json").read_text())["text_config"]
    folder = tiny.variant(pair[1], tmp_path / "other", text_config=stored | text, **config)
    with pytest.raises(ModelError, match=cause):
        Engine(pair[0], draft=folder, device="cpu")


def test_it_needs_a_gemma_4(pair, target):
    with pytest.raises(ModelError, match="cannot draft for a llama model"):
        Engine(target, draft=pair[1], device="cpu")
    with pytest.raises(ModelError, match="set it as its model's draft"):
        Engine(pair[1], device="cpu")


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_among_ranks_it_drafts_only_if_the_first_has_all_kv_heads(tmp_path, kv_heads, monkeypatch, recwarn):
    shape = tiny.SHAPE | tiny.FAMILIES["gemma4-e"] | {"num_key_value_heads": kv_heads}
    files = open_model(tiny.save_model(tmp_path / "target", **shape))
    folder = str(save_assistant(tmp_path / "assistant", shape))
    group = SimpleNamespace(rank=0, count=2)
    loader = Loader(EngineArgs(files.name), files, read_config(files), tiny.exact_backend(), group)
    monkeypatch.setattr(catalog, "candidates", lambda *_: [catalog.Candidate(folder, "it is listed")])
    assert choose_drafter("auto", loader).name == (folder if kv_heads == 1 else "lookup")
    assert any("tensor_parallel divides them" in str(each.message) for each in recwarn) == (kv_heads == 2)
