"""Tool calls of a random model, which only a grammar can make it write."""

import pytest
from transformers import PreTrainedTokenizerFast

from specfast import Engine, SettingError, Tree
from tests import agents, tiny
from tests.agents import CHAT, TOOLS
from tests.tiny import outcome

SIGNS = [
    "<tool_call> arguments",
    "<tool_call> <function=",
    "[TOOL_CALLS]",
    "[TOOL_CALLS] [ARGS]",
    'ipython "parameters"',
]
NAMED = {"type": "function", "function": {"name": "roll"}}


def asking(signs=SIGNS[0], **settings):
    variables = {"chat_template": agents.template(signs)}
    return {
        "tools": TOOLS,
        "chat_template_kwargs": variables,
        "temperature": 20,
        "max_new_tokens": 1500,
        **settings,
    }


@pytest.mark.parametrize("signs", SIGNS)
def test_a_required_call_is_valid_in_every_format(agent, signs):
    counts, names = set(), set()
    for seed in range(10):
        plain = agent.generate(CHAT, **asking(signs, tool_choice="required", seed=seed, speculate=0))
        assert plain.content == "" and all(
            agents.is_valid(call.name, call.arguments) for call in plain.tool_calls
        )
        fast = agent.generate(CHAT, **asking(signs, tool_choice="required", seed=seed, speculate=Tree(30)))
        assert outcome(fast) == outcome(plain) and fast.stats.target_calls < plain.stats.target_calls / 3
        counts.add(len({call.id for call in plain.tool_calls}))
        names |= {call.name for call in plain.tool_calls}
    assert min(counts) == 1 and (max(counts) > 1) == ("ipython" not in signs) and names == {"roll", "weather"}


@pytest.mark.parametrize("signs", SIGNS)
def test_a_named_call_and_a_single_one(agent, signs):
    for seed in range(4):
        assert [
            call.name
            for call in agent.generate(CHAT, **asking(signs, tool_choice=NAMED, seed=seed)).tool_calls
        ] == ["roll"]
        single = asking(signs, tool_choice="required", parallel_tool_calls=False, seed=seed)
        assert len(agent.generate(CHAT, **single).tool_calls) == 1


def test_of_several_templates_the_one_for_tools_gives_the_format(agent, monkeypatch):
    templates = {"default": agents.template(SIGNS[1]), "tool_use": agents.template(SIGNS[2])}
    monkeypatch.setattr(agent.text_tokenizer, "chat_template", templates)
    found = agent.generate(CHAT, tools=TOOLS, tool_choice=NAMED, max_new_tokens=20)
    assert found.text.startswith("[TOOL_CALLS]")


def test_a_call_that_is_cut_off_is_text(agent):
    found = agent.generate(CHAT, **asking(tool_choice=NAMED, max_new_tokens=12))
    assert (found.tool_calls, found.content) == ([], found.text) and found.text.startswith(
        '<tool_call>\n{"name"'
    )


def test_none_leaves_the_tools_out_of_the_prompt(agent):
    with_tools, without, never = (
        agent.generate(CHAT, max_new_tokens=1, **each).prompt_token_ids
        for each in ({"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "none"}, {})
    )
    assert "[tools]weather,roll" in agent.text_tokenizer.decode(with_tools) and without == never


def test_a_history_takes_calls_in_either_form(agent):
    (call,) = agent.generate(CHAT, **asking(tool_choice=NAMED)).tool_calls
    sides = call.arguments["sides"]
    spelt = {
        "id": call.id,
        "type": "function",
        "function": {"name": "roll", "arguments": f'{{"sides":{sides}}}'},
    }
    for form in (call, spelt):
        turns = [
            {"role": "assistant", "content": None, "tool_calls": [form]},
            {"role": "tool", "content": "4", "tool_call_id": call.id},
        ]
        prompt = agent.text_tokenizer.decode(
            agent.generate(CHAT + turns, **asking(max_new_tokens=1)).prompt_token_ids
        )
        assert f'({call.id} roll {{"sides": {sides}}})[tool]4{call.id}' in prompt


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"tools": [{"type": "function"}]}, "each of tools"),
        ({"tools": TOOLS * 2}, "different"),
        ({"tools": TOOLS[:1], "tool_choice": NAMED}, "weather"),
        ({"tools": [], "tool_choice": "required"}, "no tools"),
        ({"tool_choice": "any"}, "required"),
        ({"signs": ""}, "none of the known formats"),
        ({"tools": [agents.tool("a", b={"type": "nothing"})], "tool_choice": "required"}, "nothing"),
    ],
)
def test_bad_tools_are_named(agent, settings, cause):
    with pytest.raises(SettingError, match=cause):
        agent.generate(CHAT, **asking(**settings))


def test_the_xml_format_writes_every_kind_of_string_bare(agent):
    maybe, linked = {"anyOf": [{"enum": ["1"]}, {"type": "null"}]}, {"$ref": "#/$defs/Kind"}
    tool = agents.tool("f", a=maybe, b=linked, c={"type": ["string", "null"], "enum": ["x", None]})
    tool["function"]["parameters"]["$defs"] = {"Kind": {"const": "true"}}
    asked = (asking(SIGNS[1], tools=[tool], tool_choice="required", seed=seed) for seed in range(12))
    found = {
        each
        for settings in asked
        for call in agent.generate(CHAT, **settings).tool_calls
        for each in call.arguments.items()
    }
    assert found == {("a", "1"), ("a", None), ("b", "true"), ("c", "x"), ("c", None)}


def test_tags_of_reasoning_that_are_special_tokens(agent_model, tmp_path):
    tokenizer = PreTrainedTokenizerFast.from_pretrained(
        model := tiny.variant(agent_model, tmp_path / "model")
    )
    tokenizer.add_special_tokens({"extra_special_tokens": ["<think>", "</think>"]})
    tokenizer.save_pretrained(model)
    settings = {
        "chat_template_kwargs": {"thinks": True},
        "logit_bias": {tokenizer.convert_tokens_to_ids("</think>"): 4},
    }
    engine = Engine(model, device="cpu")
    assert engine.generate(CHAT, choices=["yes"], **settings).content == "yes"
    assert (free := engine.generate(CHAT, **settings)).content == free.text and "</think>" not in free.text
