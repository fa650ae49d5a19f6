"""What agents and evaluation harnesses send, against a real server."""

import json
import re

import pytest

from tests import agents, tiny
from tests.agents import CHAT, TOOLS
from tests.server.running import HEADERS, openai, serving, until

ROUTE, PAGE = "/v1/chat/completions", "http://localhost:3000"


@pytest.fixture(scope="module")
def server(tmp_path_factory, agent_model):
    folder = tmp_path_factory.mktemp("server")
    model = tiny.variant(agent_model, folder / "model")
    (model / "chat_template.jinja").rename(folder / "own.jinja")
    flags = f"--chat-template={folder}/own.jinja", "--served-model-name=tiny", f"--allow-origin={PAGE}/"
    with serving(folder, model, *flags, f"--draft={model}", "--threads=1") as server:
        yield server
        assert "secret" not in server.log.read_text() and "Traceback" not in server.log.read_text()


def content(server, **body):
    status, answer = server.ask({"messages": CHAT, "seed": 1, "max_tokens": 200, **body}, ROUTE)
    assert status == 200, answer
    return answer["choices"][0]["message"]["content"]


def test_parse_and_every_spelling_of_a_constraint(server, agent):
    pydantic = pytest.importorskip("pydantic")

    class Point(pydantic.BaseModel):
        x: bool
        y: bool

    message = (
        server.client.chat.completions.parse(model="tiny", messages=CHAT, response_format=Point, seed=1)
        .choices[0]
        .message
    )
    assert isinstance(message.parsed, Point)
    schema = openai.pydantic_function_tool(Point)["function"]["parameters"]
    assert (
        message.content
        == content(server, guided_json=json.dumps(schema))
        == content(server, structured_outputs={"json": schema})
    )
    assert content(server, response_format={"type": "json_object"}, max_tokens=1) == "{"
    for name, own, value in (
        ("regex", "regex", "[a-z]{9}"),
        ("choice", "choices", ["ab", "cd"]),
        ("grammar", "grammar", "start: /[0-9]{4}/"),
    ):
        expected = agent.generate(CHAT, temperature=1, seed=1, **{own: value}).text
        assert (
            content(server, structured_outputs={name: value})
            == content(server, **{f"guided_{name}": value})
            == expected
        )


def test_a_tool_loop_streamed_or_not(server):
    ask = {"model": "tiny", "tools": TOOLS, "tool_choice": "required", "seed": 2, "n": 8, "temperature": 2}
    whole = server.client.chat.completions.create(messages=CHAT, **ask).choices
    with server.client.chat.completions.stream(messages=CHAT, **ask) as stream:
        rebuilt = stream.get_final_completion().choices
    for one, other in zip(whole, rebuilt, strict=True):
        calls, same = (
            [(call.function.name, json.loads(call.function.arguments)) for call in each.message.tool_calls]
            for each in (one, other)
        )
        assert calls == same and all(agents.is_valid(*call) for call in calls)
        assert (one.finish_reason, other.finish_reason, one.message.content) == (
            "tool_calls",
            "tool_calls",
            None,
        )
    assert max(len(each.message.tool_calls) for each in whole) > 1

    call = (message := rebuilt[0].message).tool_calls[0]
    history = [*CHAT, message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": "a secret"}]
    assert server.client.chat.completions.create(messages=history, **ask).choices
    tokens = server.ask({"messages": history, "tools": TOOLS}, "/tokenize")[1]["tokens"]
    prompt = server.ask({"tokens": tokens}, "/detokenize")[1]["prompt"]
    assert (
        f"({call.id} {call.function.name} {call.function.arguments})" in prompt
        and f"a secret{call.id}" in prompt
    )
    assert "unknown field" not in server.log.read_text()


def test_a_call_that_is_cut_off_comes_as_text(server):
    ask = {"model": "tiny", "messages": CHAT, "tools": TOOLS, "tool_choice": "required", "max_tokens": 8}
    events = [event.choices[0] for event in server.client.chat.completions.create(**ask, stream=True)]
    assert "".join(each.delta.content for each in events) == content(server, **ask) == '<tool_call>\n{"name'
    assert events[-1].finish_reason == "length" and not any(each.delta.tool_calls for each in events)


def test_reasoning_leaves_the_content(server, agent):
    bias, variables = {agent.text_tokenizer.token_to_id("</think>"): 4}, {"thinks": True}
    expected = agent.generate(
        CHAT, temperature=1, seed=1, max_new_tokens=200, logit_bias=bias, chat_template_kwargs=variables
    )
    ask = {"logit_bias": bias, "chat_template_kwargs": variables}
    assert expected.reasoning and content(server, **ask) == expected.content
    hidden = server.ask({"messages": CHAT, "max_tokens": 9, "include_reasoning": False, **ask}, ROUTE)[1]
    assert "reasoning" not in hidden["choices"][0]["message"]
    assert content(server, **ask, guided_choice=["yes"]) == "yes"
    events = server.client.chat.completions.create(
        model="tiny",
        messages=CHAT,
        seed=1,
        max_tokens=200,
        stream=True,
        extra_body=ask,
    )
    deltas = [event.choices[0].delta.model_dump() for event in events]
    assert [
        "".join(delta.get(key, "") for delta in deltas)
        for key in ("reasoning", "reasoning_content", "content")
    ] == [
        expected.reasoning,
        expected.reasoning,
        expected.content,
    ]


@pytest.mark.parametrize("tokens", [0, 1])
def test_echo_scores_the_prompts(server, agent, tokens):
    texts = [f"é {number}" for number in range(20)]
    ask = {"model": "tiny", "max_tokens": tokens, "echo": True, "logprobs": 1, "logit_bias": {tiny.EOS: 100}}
    answer = server.client.completions.create(prompt=texts, **ask)
    for choice, text in zip(answer.choices, texts, strict=True):
        found, ids = choice.logprobs, agent.text_tokenizer.encode(text)
        assert found.token_logprobs == [None, *agent.score(ids + [tiny.EOS] * tokens)] and choice.text == text
        assert found.top_logprobs[0] is None and found.text_offset[:5] == [0, 0, 0, 1, 2]
        best = agent.generate(ids[:2], max_new_tokens=1, logprobs=0).logprobs[0].logprob
        assert max(found.top_logprobs[2].values()) == best
        assert choice.finish_reason == ("stop" if tokens else "length")
    assert answer.usage.completion_tokens == 20 * tokens
    events = [each.choices[0] for each in server.client.completions.create(prompt=ids, stream=True, **ask)]
    assert [value for each in events for value in each.logprobs.token_logprobs] == found.token_logprobs
    assert (
        "".join(each.text for each in events) == f"<s>{text}"
        and events[-1].finish_reason == choice.finish_reason
    )


def test_tokenize_and_detokenize(server, agent):
    ids = agent.text_tokenizer.encode("中 a")
    assert server.ask({"prompt": "中 a"}, "/tokenize") == (
        200,
        {"count": 6, "max_model_len": 2000, "tokens": ids},
    )
    assert server.ask({"prompt": "中 a", "add_special_tokens": False}, "/tokenize")[1]["tokens"] == ids[1:]
    assert server.ask({"prompt": "a" * 5000}, "/tokenize")[1]["count"] == 5001
    assert server.ask({"tokens": ids[1:]}, "/detokenize") == (200, {"prompt": "中 a"})
    assert [
        server.ask(body, path)[0] for body, path in (({}, "/tokenize"), ({"tokens": [267]}, "/detokenize"))
    ] == [400] * 2


def test_vllms_further_parameters(server, agent):
    assert len(content(server, guided_regex="a+", min_tokens=6, logit_bias={tiny.EOS: 100})) == 6
    assert content(server, skip_special_tokens=False, logit_bias={tiny.BOS: 100}, max_tokens=2) == "<s><s>"
    begun = [*CHAT, {"role": "assistant", "content": "Once"}]
    tokens = server.ask({"messages": begun, "continue_final_message": True}, "/tokenize")[1]["tokens"]
    expected = agent.generate(tokens, temperature=1, seed=1, max_new_tokens=200).text
    assert agent.text_tokenizer.decode(tokens).endswith("]Once")
    assert (
        content(server, messages=begun, continue_final_message=True, add_generation_prompt=False) == expected
    )

    ask = {
        "prompt": "a",
        "seed": 0,
        "max_tokens": 30,
        "prediction": {"type": "content", "content": "a secret"},
    }
    answers = [server.ask({**ask, "speculate": rule})[1] for rule in (0, 5, "tree:9")]
    assert len({each["choices"][0]["text"] for each in answers}) == 1
    assert [
        each["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0 for each in answers
    ] == [False, True, True]
    assert server.ask({**ask, "speculate": "head:/etc"})[0] == 400


def test_only_the_named_origin_may_call_from_a_page(server):
    def allowed(origin, method, headers):
        connection = server.send(path="/v1/models", headers={"Origin": origin, **headers}, method=method)
        response = connection.getresponse()
        connection.close()
        return response.status == 200 and response.headers["Access-Control-Allow-Origin"] == origin

    preflight = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    assert (
        allowed(PAGE, "OPTIONS", preflight) and allowed(PAGE, "GET", HEADERS) and not allowed(PAGE, "GET", {})
    )
    assert not allowed("http://elsewhere", "OPTIONS", preflight) and not allowed(
        "http://elsewhere", "GET", HEADERS
    )


def test_a_request_has_a_line_in_the_log_and_its_times_in_the_metrics(server):
    names = "inter_token_latency_seconds_count", "e2e_request_latency_seconds_count"
    before = [server.metric(name) for name in names]
    answer = server.ask({"prompt": "a secret", "max_tokens": 12, "ignore_eos": True})[1]
    until(lambda: answer["id"] in server.log.read_text())
    assert re.search(
        rf"/v1/completions 200 in [\d.]+ s: {answer['id']}, 9 prompt tokens \(0 cached\), 12 new",
        server.log.read_text(),
    )
    assert [server.metric(name) - old for name, old in zip(names, before, strict=True)] == [11, 1]
