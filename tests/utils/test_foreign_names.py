"""A keyword or a flag from transformers, vLLM or llama.cpp gets an error that names ours."""

import re
from pathlib import Path

import pytest
import typer

from specfast import Engine, Request, SettingError
from specfast.cli import app
from specfast.utils import foreign_names
from specfast.utils.foreign_names import ENGINE_ARGUMENTS, SETTINGS


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("max_tokens", "specfast calls it max_new_tokens"),
        ("do_sample", "a temperature above 0 samples"),
        ("enable_thinking", "goes into chat_template_kwargs"),
        ("assistant_model", "draft is an argument of Engine"),
        ("system_prompt", "the first of a chat's messages"),
        ("temprature", "did you mean temperature"),
        ("colour", "the settings are max_new_tokens, "),
    ],
)
def test_a_setting(engine, name, remedy):
    calls = (
        lambda: engine.generate("a", **{name: 1}),
        lambda: engine.generate([Request("a", **{name: 1})]),
        lambda: next(engine.stream("a", **{name: 1})),
    )
    for call in calls:
        with pytest.raises(SettingError, match=f"no setting '{name}'.*{remedy}"):
            call()


@pytest.mark.parametrize(
    ("name", "remedy"),
    [
        ("max_model_len", "specfast calls it max_context"),
        ("load_in_4bit", "quantize takes int8 or int4"),
        ("repeat_penalty", "repetition_penalty is a setting of generate"),
    ],
)
def test_an_argument_is_refused_before_the_model_is_looked_for(name, remedy):
    with pytest.raises(SettingError, match=remedy):
        Engine("missing", **{name: 1})


def test_score_takes_no_setting_for_sampling(engine):
    with pytest.raises(SettingError, match="temperature is a setting of generate"):
        engine.score("ab", temperature=1)


@pytest.mark.parametrize(
    ("arguments", "remedies"),
    [
        ("serve m --max-model-len=9 -tp 2", ["calls it --max-context", "calls it --tensor-parallel"]),
        ("generate -m m -p hi -n -1", ["first argument", "without a name", "calls it --max-new-tokens"]),
        ("generate m hi --raw -ngl 99", ["--device chooses"]),
        ("generate m hi --top_k 3", ["calls it --top-k"]),
        ("chat -hf m", ["first argument"]),
        ("chat m -np 2", ["--max-batch, but this command does not take it"]),
    ],
)
def test_a_flag(specfast_command, arguments, remedies):
    lines = specfast_command(*arguments.split(), status=2).err.splitlines()
    assert all(remedy in line for remedy, line in zip(remedies, lines, strict=True))


def test_a_value_or_a_prompt_may_look_like_a_foreign_flag(specfast_command, target):
    arguments = "generate", target, "--max-new-tokens=1", "--system", "-n", "--", "--temp"
    assert "1 tokens" in specfast_command(*arguments, status=0).err


def test_the_tables_and_the_docs_name_only_what_exists():
    flags = {
        flag.removeprefix("--").replace("-", "_")
        for command in typer.main.get_command(app).commands.values()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts)
    }
    ours = {*flags, *ENGINE_ARGUMENTS, *SETTINGS, "progress"}
    assert {*foreign_names._SYNONYMS, *re.findall(r"\{(\w+)\}", " ".join(foreign_names._ADVICE))} <= ours

    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    rows = re.findall(r"^\| `(\w+)[^|]*\|(.*)", page, re.MULTILINE)
    assert len(rows) > 10
    for name, others in rows:
        assert name in ours
        for other in re.findall(r"`([\w-]+)", others):
            other = other[2:].replace("-", "_") if other.startswith("--") else other
            assert other in ours or foreign_names.our_name(other) or foreign_names.advice(other), other
