"""Tool calls of a random model, which only a grammar can make it write."""

import json

import pytest
from transformers import PreTrainedTokenizerFast

from specfast import ConstraintError, Engine, SettingError, Tree
from tests import agents, tiny
from tests.agents import CHAT, TOOLS
from tests.tiny import outcome

SIGNS = [
    "<tool_call> arguments",
    "<tool_call> <function=",
    "[TOOL_CALLS]",
    "[TOOL_CALLS] [ARGS]",
    'ipython "parameters"',
    "<|tool_call|> <|start_of_role|>",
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
    assert min(counts) == 1 and max(counts) > 1 and names == {"roll", "weather"}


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


NO_TOOLS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]"


def calls_of(result):
    return [(call.name, call.arguments) for call in result.tool_calls]


def prompt_of(agent, chat, template, **settings):
    variables = {"chat_template": template}
    result = agent.generate(chat, chat_template_kwargs=variables, max_new_tokens=1, **settings)
    return agent.text_tokenizer.decode(result.prompt_token_ids)


LOOP = [
    *CHAT,
    {
        "role": "assistant",
        "tool_calls": [{"id": "long_id", "function": {"name": "f", "arguments": '{"a": "é"}'}}],
    },
    {"role": "tool", "tool_call_id": "long_id", "content": "4"},
]
NOTICE = "\n\nTime is up, so I will answer now."
CALL = '{"name": "f", "arguments": {"a": "é"}}'


def test_a_template_without_tools_gets_the_generic_format(agent):
    prompt = prompt_of(agent, [{"role": "system", "content": "Be brief."}, *LOOP], NO_TOOLS, tools=TOOLS)
    assert (
        prompt.startswith("[system]Be brief.\n\nYou can call") and json.dumps(TOOLS[1]["function"]) in prompt
    )
    loop = (
        f"[assistant]<tool_call>\n{CALL}\n</tool_call>[user]<tool_response>\n4\n</tool_response>[assistant]"
    )
    assert prompt.endswith(loop)
    (call,) = agent.generate(
        CHAT, tools=TOOLS, tool_choice=NAMED, chat_template_kwargs={"chat_template": NO_TOOLS}
    ).tool_calls
    assert agents.is_valid(call.name, call.arguments)


@pytest.mark.parametrize(
    ("signs", "written"),
    [(SIGNS[0], f"<tool_call>\n{CALL}\n</tool_call>"), (SIGNS[5], f"<|tool_call|>[{CALL}]")],
)
def test_a_template_that_leaves_calls_out_gets_them_as_the_model_wrote_them(agent, signs, written):
    assert f"[assistant]{written}[tool]4" in prompt_of(agent, LOOP, f"{NO_TOOLS}{{# {signs} #}}", tools=TOOLS)


def test_smollm3_does_not_reason_behind_a_result(agent):
    template = "{{ xml_tools | length }}" + NO_TOOLS + "{# <tool_call> #}"
    assert prompt_of(agent, CHAT, template, tools=TOOLS) == "2[user]go[assistant]"
    empty = "<think>\n\n</think>\n"
    for ending in ("", empty):  # The template writes that itself if thinking is off.
        variables = {"chat_template": f"{template}{{{{ {ending!r} }}}}"}
        result = agent.generate(LOOP, tools=TOOLS, chat_template_kwargs=variables, max_new_tokens=1)
        assert agent.text_tokenizer.decode(result.prompt_token_ids).endswith(f"[tool]4[assistant]{empty}")
        assert agent.text_tokenizer.token_to_id("</think>") in result.prompt_token_ids


def test_mistrals_templates_get_ids_of_nine_characters(agent):
    prompt = prompt_of(agent, LOOP, agents.template(SIGNS[2]), tools=TOOLS)
    own_id = prompt.partition("[assistant](")[2].split()[0]
    assert len(own_id) == 9 and own_id.isalnum() and f"[tool]4{own_id}" in prompt


ROLLS = [
    'So.<tool_call>\n{"name": "roll", "arguments": {"sides": 7}}\n</tool_call>',
    "So.<tool_call>\n<function=roll>\n<parameter=sides>\n7\n</parameter>\n</function>\n</tool_call>",
    'So.[TOOL_CALLS][{"name": "roll", "arguments": {"sides": 7}}]',
    'So.[TOOL_CALLS]roll[ARGS]{"sides": 7}',
    '{"name": "roll", "parameters": {"sides": 7}}',
    'So.<|tool_call|>[{"name": "roll", "arguments": {"sides": 7}}]',
]


def rolling(strict):
    tool = agents.tool("roll", sides={"enum": [6]})
    tool["function"]["strict"] = strict
    return tool


@pytest.mark.parametrize(("signs", "text"), [*zip(SIGNS, ROLLS, strict=True)], ids=SIGNS)
def test_a_strict_function_is_held_to_its_schema_and_all_else_is_free(agent, signs, text):
    with agents.scripted(agent, text):
        assert calls_of(agent.generate(CHAT, **asking(signs, tools=[rolling(True)]))) == [
            ("roll", {"sides": 6})
        ]
        other = {"type": "function", "function": {"name": "other", "strict": True}}
        assert calls_of(agent.generate(CHAT, **asking(signs, tools=[rolling(False), other]))) == [
            ("roll", {"sides": 7})
        ]
    with agents.scripted(agent, plain := '{"a": "<tool"} é\n'):
        assert agent.generate(CHAT, **asking(signs, tools=[rolling(True)])).content == plain


@pytest.mark.parametrize("fixture", ["agent", "engine"], ids=["tags as tokens", "plain tags"])
@pytest.mark.parametrize("index", [0, 1, 2, 3, 5], ids=SIGNS.__getitem__)
def test_text_may_stand_between_and_behind_strict_calls(request, fixture, index):
    engine = request.getfixturevalue(fixture)
    with agents.scripted(engine, text := f"{ROLLS[index]}\n{ROLLS[index]}\nSo."):
        result = engine.generate(CHAT, **asking(SIGNS[index], tools=[rolling(True)], max_new_tokens=250))
    assert result.text == text.replace("7", "6") and calls_of(result) == [("roll", {"sides": 6})] * 2


def test_a_line_break_behind_a_required_call_forces_no_other(agent):
    with agents.scripted(agent, text := ROLLS[0].removeprefix("So.") + "\n"):
        assert agent.generate(CHAT, **asking(tools=[rolling(False)], tool_choice="required")).text == (
            text.replace("7", "6")
        )


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("rest", ["", f" No.</think>{ROLLS[0].removeprefix('So.')}"], ids=["made", "a draft"])
def test_a_grammar_allows_a_call_within_the_reasoning(agent, tool_choice, rest):
    settings = asking(tools=[rolling(True)], tool_choice=tool_choice)
    settings["chat_template_kwargs"]["thinks"] = True
    with agents.scripted(agent, text := ROLLS[0] + rest):
        result = agent.generate(CHAT, **settings)
    assert result.text == text.replace("7", "6") and calls_of(result) == [("roll", {"sides": 6})]


@pytest.mark.parametrize("opening", ["<think>", ""], ids=["by the model", "by the prompt"])
@pytest.mark.parametrize("signs", SIGNS[:2] + SIGNS[4:])
def test_a_strict_function_lets_an_answer_end_within_its_reasoning(agent, signs, opening):
    settings = asking(signs, tools=[rolling(True)], max_new_tokens=30)
    settings["chat_template_kwargs"]["thinks"] = None if opening else True
    with agents.scripted(agent, f"{opening}It rains."):
        result = agent.generate(CHAT, **settings)
    assert (result.reasoning, result.finish_reason) == ("It rains.", "stop")


def test_a_strict_call_is_validated_even_if_the_answer_is_cut_off_behind_it(agent):
    tool = agents.tool("roll", sides={"not": {"const": 7}})
    tool["function"]["strict"] = True
    limit = len(agent.text_tokenizer.encode(ROLLS[0], add_special_tokens=False))
    with agents.scripted(agent, ROLLS[0]), pytest.raises(ConstraintError, match="the call of roll") as caught:
        agent.generate(CHAT, **asking(tools=[tool], max_new_tokens=limit))
    assert caught.value.result.finish_reason == "length"


def test_a_strict_function_does_not_turn_granites_empty_list_into_a_call(agent):
    with agents.scripted(agent, text := "<|tool_call|>[]"):
        assert agent.generate(CHAT, **asking(SIGNS[5], tools=[rolling(True)])).text == text


def test_a_strict_call_that_evades_the_grammar_is_an_error(agent):
    bare = '{"name": "roll", "arguments": {"sides": 7}}'
    with agents.scripted(agent, bare), pytest.raises(ConstraintError, match="the call of roll"):
        agent.generate(CHAT, **asking(tools=[rolling(True)]))


LABEL = agents.tool("f", label={"type": "string"})["function"]["parameters"]
POINT = {"type": "object", "properties": {"x": {"type": "integer"}}}


@pytest.mark.parametrize(
    ("schema", "arguments"),
    [
        ({"$ref": "#/$defs/a", "$defs": {"a": LABEL}}, {"label": "12"}),
        (
            {"properties": {"n": {"type": "integer"}}, "oneOf": [{"required": ["x"]}, LABEL]},
            {"n": 1, "label": "12"},
        ),
        ({"allOf": [LABEL, POINT]}, {"label": "a </parameter> b", "x": 2}),
        ({"additionalProperties": {"type": "string"}}, {"one": "1", "two": "2"}),
        ({"properties": {"a": POINT, "b": {"$ref": "#/properties/a"}}}, {"b": {"x": 2}}),
        ({"properties": {"n": {"type": "integer"}, "next": {"$ref": "#"}}}, {"next": {"n": 2}}),
        ({"properties": {"a": {"anyOf": [{"const": "all"}, {"type": "integer"}]}}}, {"a": 5}),
        ({"properties": {"a": {"type": "boolean"}, "b": {}}}, {"a": True, "b": "any"}),
    ],
    ids=lambda value: str(value)[:40],
)
def test_the_xml_grammar_allows_what_the_schema_does(agent, schema, arguments):
    values = {
        key: json.dumps(value) if isinstance(value, dict) else value for key, value in arguments.items()
    }
    parameters = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in values.items())
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with agents.scripted(agent, text := f"<tool_call>\n<function=f>\n{parameters}</function>\n</tool_call>"):
        result = agent.generate(CHAT, **asking(SIGNS[1], tools=tools, tool_choice="required"))
    assert result.text == text and calls_of(result) == [("f", arguments)]


def test_the_xml_grammar_lets_no_string_run_into_the_next_parameter(agent):
    tools = [agents.tool("f", a={"type": "string"}, b={"type": "string"})]
    text = "<tool_call>\n<function=f>\n<parameter=a>\nx\n<parameter=b>"
    with agents.scripted(agent, text):
        result = agent.generate(
            CHAT, **asking(SIGNS[1], tools=tools, tool_choice="required", max_new_tokens=45)
        )
    assert result.text.startswith(text[:-3]) and not result.text.startswith(text)


def test_a_checkpoints_response_template_reads_its_calls(agent_model, tmp_path):
    pytest.importorskip("transformers.utils.chat_parsing")
    path = tiny.variant(agent_model, tmp_path / "model") / "tokenizer_config.json"
    field = {"open": "[ARGS]", "content": "json", "repeats": True}
    description = {"start_anchor": "[assistant]", "fields": {"tool_calls": field, "content": {}}}
    path.write_text(json.dumps({**json.loads(path.read_text()), "response_template": description}))
    with tiny.core(path.parent, device="cpu") as engine:
        with agents.scripted(engine, 'So.[ARGS]{"name": "roll", "arguments": {"sides": 6}}'):
            result = engine.generate(CHAT, **asking("", tools=[rolling(True)]))
        assert (result.content, calls_of(result)) == ("So.", [("roll", {"sides": 6})])
        with pytest.raises(SettingError, match="not how to enforce"):
            engine.generate(CHAT, **asking("", tool_choice="required"))


@pytest.mark.parametrize("constraint", [{}, {"regex": "[a-f]{5}"}], ids=str)
@pytest.mark.parametrize(
    "tags", [("<think>", "</think>"), ("[THINK]", "[/THINK]")], ids=["tokens", "plain text"]
)
def test_a_budget_ends_the_reasoning_with_any_drafts(agent, tags, constraint):
    template = NO_TOOLS + tags[0] + ("{# [TOOL_CALLS] #}" if "[" in tags[0] else "")
    letters = agent.text_tokenizer.encode("abcdef", add_special_tokens=False)
    settings = {"chat_template_kwargs": {"chat_template": template}, "logit_bias": dict.fromkeys(letters, 30)}
    settings |= {"max_new_tokens": 130, "temperature": 1, "seed": 0, **constraint}
    for budget in (0, 7, 70):
        plain = agent.generate(CHAT, reasoning_budget=budget, speculate=0, **settings)
        notice = NOTICE if budget else ""
        assert plain.text[budget:].startswith(f"{notice}\n{tags[1]}") and plain.content.isalpha()
        assert outcome(
            agent.generate(CHAT, reasoning_budget=budget, speculate=Tree(20), **settings)
        ) == outcome(plain)


@pytest.mark.parametrize(
    ("text", "written"),
    [("<think>a€bcd", f"<think>a€{NOTICE}\n</think>"), ("<think>a</think>bcdef",) * 2, ("no thought",) * 2],
)
def test_a_budget_waits_for_a_whole_character_and_leaves_other_text_alone(agent, text, written):
    with agents.scripted(agent, text):
        assert agent.generate(CHAT, reasoning_budget=3, chat_template_kwargs={"thinks": None}).text == written


def test_granite_reasons_in_plain_tags_if_its_own_switch_asks_for_them(engine):
    template = "{% if thinking %}Use <think>.{% endif %}" + NO_TOOLS + f"{{# {SIGNS[5]} #}}"
    with agents.scripted(engine, text := "<think>a</think><response>b</response>"):
        for enabled, parts in ((True, ("a", "b")), (False, (None, text))):
            variables = {"chat_template": template, "enable_thinking": enabled}
            result = engine.generate(CHAT, chat_template_kwargs=variables)
            assert (result.reasoning, result.content) == parts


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
    free = engine.generate(CHAT, reasoning_budget=2, **settings)
    assert free.reasoning == free.text.partition("</think>")[0].strip() and "</think>" in free.text
