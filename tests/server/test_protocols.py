"""One scripted answer in each of the three protocols, streamed and whole. The server runs in this process."""

import http.client
import json
import threading
from contextlib import closing
from unittest.mock import patch

import pytest

from tests import agents, tiny
from tests.agents import CHAT, scripted
from tests.server.running import openai, serving_here

pydantic = pytest.importorskip("pydantic")

COMPLETIONS = "/v1/chat/completions"
RESPONSES = "/v1/responses"
MESSAGES = "/v1/messages"
ROUTES = [COMPLETIONS, RESPONSES, MESSAGES]

TOOL = agents.tool("note", text={"type": "string"})
SCHEMA = TOOL["function"]["parameters"]
BODIES = {
    COMPLETIONS: {"messages": CHAT, "tools": [TOOL]},
    RESPONSES: {"input": "go", "tools": [{"type": "function", **TOOL["function"]}]},
    MESSAGES: {"messages": CHAT, "tools": [{"name": "note", "input_schema": SCHEMA}]},
}
INCOMPLETE = {COMPLETIONS: "length", RESPONSES: "incomplete", MESSAGES: "max_tokens"}
CALLS = [("note", {"text": "é one"}), ("note", {"text": "two"})]
WRITTEN = [
    f"<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in CALLS
]
ANSWER = "<think>\nHm.\n</think>\n\nLet me see.\n" + "\n".join(WRITTEN)

TEMPLATE = (
    "{% if tools %}[tools]{{ tools | tojson }}{% endif %}{% for m in messages %}[{{ m.role }}]"
    "{{ m.reasoning_content }}|{{ m.content }}{% for call in m.tool_calls or [] %}"
    "({{ call.id }} {{ call.function.name }} {{ call.function.arguments | tojson }}){% endfor %}"
    "{{ m.tool_call_id }}{% endfor %}{% if add_generation_prompt %}[assistant]{{ greeting }}"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}{# <tool_call> #}"
)
RESPONSE_EVENT = pydantic.TypeAdapter(openai.types.responses.ResponseStreamEvent)


@pytest.fixture(scope="module")
def engine(agent_model):
    with tiny.core(agent_model, draft="lookup", device="cpu", threads=1) as engine:
        engine.encoder.set_template(TEMPLATE)
        yield engine


@pytest.fixture(scope="module")
def port(engine):
    with serving_here(
        engine, {"chat_template_kwargs": {"greeting": "Hi"}, "top_p": 0.5}, keys=["key"]
    ) as port:
        yield port


@pytest.fixture
def send(port):
    def send(route, body=None, key="key"):
        """Returns the status, and the reply or a stream's events. OpenAI's types check its own."""
        credential = {"x-api-key": key} if route.startswith(MESSAGES) else {"Authorization": f"Bearer {key}"}
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            headers = {"Content-Type": "application/json", **credential}
            connection.request("POST" if body else "GET", route, body and json.dumps(body), headers)
            response = connection.getresponse()
            text = response.read().decode()
        if response.status != 200 or not (body or {}).get("stream"):
            return response.status, json.loads(text)
        events = []
        for frame in text.removesuffix("data: [DONE]\n\n").split("\n\n")[:-1]:
            name, _, data = frame.partition("data: ")
            events.append(event := json.loads(data))
            assert name == ("" if route == COMPLETIONS else f"event: {event['type']}\n")
            if route == RESPONSES:
                RESPONSE_EVENT.validate_json(data, strict=True)
            elif route == COMPLETIONS and "error" not in event:
                openai.types.chat.ChatCompletionChunk.model_validate_json(data, strict=True)
        return response.status, events

    return send


@pytest.fixture
def prompts(engine):
    """Lists the text of each prompt that the engine gets."""
    found = []
    make = engine.factory.make

    def recording(prompt, *rest):
        found.append(engine.text_tokenizer.decode(prompt))
        return make(prompt, *rest)

    with patch.object(engine.factory, "make", recording):
        yield found


def whole_parts(route, reply):
    """Returns the reasoning, the text, the calls with their arguments as JSON, and how the answer ended."""
    if route == COMPLETIONS:
        (choice,) = openai.types.chat.ChatCompletion.model_validate(reply, strict=True).choices
        calls = [(call.function.name, call.function.arguments) for call in choice.message.tool_calls or ()]
        reasoning = getattr(choice.message, "reasoning_content", "")
        return reasoning, choice.message.content, calls, choice.finish_reason
    if route == RESPONSES:
        response = openai.types.responses.Response.model_validate(reply, strict=True)
        reasoning = "".join(item.content[0].text for item in response.output if item.type == "reasoning")
        calls = [(item.name, item.arguments) for item in response.output if item.type == "function_call"]
        return reasoning, response.output_text, calls, response.status
    blocks = reply["content"]
    calls = [
        (each["name"], json.dumps(each["input"], ensure_ascii=False)) for each in blocks if "input" in each
    ]
    texts = ["".join(block.get(key, "") for block in blocks) for key in ("thinking", "text")]
    return *texts, calls, reply["stop_reason"]


def streamed_parts(route, events):
    """Returns the same from the deltas of a stream."""
    reasoning = text = ""
    calls = []
    for event in events:
        if route == COMPLETIONS:
            delta = event["choices"][0]["delta"]
            reasoning += delta.get("reasoning", "")
            text += delta["content"]
            for call in delta.get("tool_calls", ()):
                calls += [[call["function"]["name"], ""]] if "id" in call else []
                calls[call["index"]][1] += call["function"]["arguments"]
            ending = event["choices"][0]["finish_reason"]
        elif route == RESPONSES:
            reasoning += event["delta"] if event["type"] == "response.reasoning_text.delta" else ""
            text += event["delta"] if event["type"] == "response.output_text.delta" else ""
            if event["type"] == "response.output_item.added" and "name" in event["item"]:
                calls.append([event["item"]["name"], ""])
            if event["type"] == "response.function_call_arguments.delta":
                calls[-1][1] += event["delta"]
            ending = event.get("response", {}).get("status")
        else:
            delta = event.get("delta", {})
            reasoning += delta.get("thinking", "")
            text += delta.get("text", "")
            if "name" in event.get("content_block", {}):
                calls.append([event["content_block"]["name"], ""])
            if "partial_json" in delta:
                calls[-1][1] += delta["partial_json"]
            ending = events[-2]["delta"]["stop_reason"]
    return reasoning, text, list(map(tuple, calls)), ending


def both_ways(send, route, **body):
    status, reply = send(route, {**BODIES[route], "model": "any name", **body})
    assert status == 200, reply
    _, events = send(route, {**BODIES[route], **body, "stream": True})
    return whole_parts(route, reply), streamed_parts(route, events)


@pytest.mark.parametrize(
    ("route", "ending"), [*zip(ROUTES, ["tool_calls", "completed", "tool_use"], strict=True)]
)
def test_reasoning_text_and_calls_are_the_same_streamed_and_whole(engine, send, route, ending):
    calls = [(name, json.dumps(arguments, ensure_ascii=False)) for name, arguments in CALLS]
    with scripted(engine, ANSWER):
        whole, streamed = both_ways(send, route)
    assert whole == streamed == ("Hm.", "Let me see.", calls, ending)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("limit", [{"max_tokens": 45}, {}], ids=["cut off", "unreadable"])
def test_a_broken_call_is_text_when_whole_and_ends_a_stream_as_incomplete(engine, send, route, limit):
    with scripted(
        engine, text := '<tool_call>{"name": "note", "arguments": {"text": "one "two""}}</tool_call>'
    ):
        whole, (_, streamed_text, [(_, arguments)], ending) = both_ways(send, route, **limit)
    assert whole[2] == [] and len(whole[1]) > 45 and text.startswith(whole[1])
    assert (streamed_text, ending) == ("", INCOMPLETE[route]) and arguments.startswith('{"text": "one')
    assert not arguments.endswith("}")


@pytest.mark.parametrize("route", ROUTES)
def test_a_stop_string_leaves_the_reasoning_whole(engine, send, route):
    with scripted(engine, "<think>\nOne.\nTwo.\n</think>\n\nThree.\nFour."):
        whole, streamed = both_ways(send, route, stop_sequences=["\n"])
    assert whole[:3] == ("One.\nTwo.", "Three.", []) and streamed == whole


@pytest.mark.parametrize("route", ROUTES)
def test_a_stop_string_does_not_turn_a_draft_in_the_reasoning_into_a_call(engine, send, route):
    with scripted(engine, f"<think>{WRITTEN[1]}</think>No, wait."):
        whole, streamed = both_ways(send, route, stop_sequences=["No"])
    assert (whole[0], whole[2]) == (WRITTEN[1], []) and streamed == whole
    assert whole[3] not in ("tool_calls", "tool_use")


def test_the_order_of_the_events(engine, send):
    def outline(route):
        events = send(route, {**BODIES[route], "stream": True})[1]
        names = [event["type"].removeprefix("response.") for event in events]
        return [name for name, before in zip(names, ["", *names], strict=False) if name != before]

    def item(*inner):
        return ["output_item.added", *inner, "output_item.done"]

    def text_item(name):
        return item("content_part.added", f"{name}.delta", f"{name}.done", "content_part.done")

    call = item("function_call_arguments.delta", "function_call_arguments.done")
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    with scripted(engine, ANSWER):
        items = [*text_item("reasoning_text"), *text_item("output_text"), *call, *call]
        assert outline(RESPONSES) == ["created", "in_progress", *items, "completed"]
        assert outline(MESSAGES) == ["message_start", *block * 4, "message_delta", "message_stop"]
    with scripted(engine, WRITTEN[0][:-20]):
        assert outline(RESPONSES) == ["created", "in_progress", *call[:2], "incomplete"]


def test_openais_client_rebuilds_a_response_and_sends_it_back(engine, port, prompts):
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="key")
    asked = {"model": "gpt", "tools": BODIES[RESPONSES]["tools"], "instructions": "Be brief."}
    with client, scripted(engine, ANSWER):
        with client.responses.stream(input=CHAT, **asked) as stream:
            response = stream.get_final_response()
        one, two = [item.call_id for item in response.output[2:]]
        results = [{"type": "function_call_output", "call_id": call, "output": "ok"} for call in (one, two)]
        again = client.responses.create(input=[*CHAT, *response.output, *results], **asked)
    calls = f'({one} note {{"text": "é one"}})({two} note {{"text": "two"}})'
    history = f"[system]|Be brief.[user]|go[assistant]Hm.|Let me see.{calls}[tool]|ok{one}[tool]|ok{two}"
    assert prompts[1].endswith(f"{history}[assistant]Hi")
    assert again.usage.input_tokens_details.cached_tokens > response.usage.input_tokens - 32
    assert (again.usage.output_tokens_details.reasoning_tokens, again.top_p) == (7, 0.5)


def test_anthropics_blocks_become_a_chat_and_are_counted(send, prompts):
    use = {"type": "tool_use", "id": "a", "name": "note", "input": {"text": "x"}}
    thought = {"type": "thinking", "thinking": "Hm.", "signature": "unsigned"}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "no", "is_error": True}
    turns = [
        *CHAT,
        {"role": "assistant", "content": [thought, use]},
        {"role": "user", "content": [result, {"type": "text", "text": "And?"}]},
        {"role": "assistant", "content": "Well"},
    ]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    body = {**BODIES[MESSAGES], "system": system, "messages": turns}
    usage = [send(MESSAGES, {**body, "max_tokens": 1})[1]["usage"] for _ in range(2)][1]
    history = '[system]|Be brief.[user]|go[assistant]Hm.|(a note {"text": "x"})[tool]|Error: noa[user]|And?'
    assert prompts[0].endswith(f"{history}[assistant]|Well")
    total = usage["input_tokens"] + usage["cache_read_input_tokens"]
    assert usage["input_tokens"] <= 16 and send(f"{MESSAGES}/count_tokens", body) == (
        200,
        {"input_tokens": total},
    )


def test_anthropics_reply_names_its_stop_sequence(engine, send):
    with scripted(engine, "one two"):
        reply = send(MESSAGES, {"messages": CHAT, "stop_sequences": ["zz", " t"]})[1]
    assert (reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]) == (
        "one",
        "stop_sequence",
        " t",
    )


SEVEN = {"type": "json_schema", "schema": {"const": 7}}


@pytest.mark.parametrize(
    ("route", "formatted", "named"),
    [
        (
            RESPONSES,
            {"text": {"format": {**SEVEN, "name": "n", "strict": True}}},
            {"type": "function", "name": "note"},
        ),
        (MESSAGES, {"output_config": {"format": SEVEN}}, {"type": "tool", "name": "note"}),
    ],
)
def test_a_format_and_a_named_tool_constrain_the_answer(engine, send, route, formatted, named):
    with scripted(engine, "\n".join(WRITTEN)):
        for _, text, calls, _ in both_ways(send, route, tools=[], **formatted):
            assert (text, calls) == ("7", [])
        for _, text, calls, _ in both_ways(send, route, tool_choice=named):
            assert (text, len(calls)) == ("", 1)


@pytest.mark.parametrize("route", ROUTES)
def test_a_stream_never_completes_a_call_that_fails_its_schema(engine, send, route):
    body = json.loads(json.dumps(BODIES[route]).replace('"string"', '"string", "not": {"const": "two"}'))
    body["tools"][0].get("function", body["tools"][0])["strict"] = True
    with scripted(engine, WRITTEN[1]):
        status, reply = send(route, body)
        events = send(route, {**body, "stream": True})[1]
    assert status == 422 and "does not fit its schema" in reply["error"]["message"]
    assert [event["error"] for event in events if "error" in event] == [reply["error"]]
    pieces = [json.dumps(event) for event in events if "error" not in event and "response" not in event]
    assert any('\\"' in piece for piece in pieces) and not any('}"' in piece for piece in pieces)


@pytest.mark.parametrize(
    ("route", "options", "reasoning"),
    [
        (COMPLETIONS, {"reasoning_effort": "none"}, 0),
        (COMPLETIONS, {"reasoning_effort": "minimal"}, 255),
        (COMPLETIONS, {"reasoning_effort": "high"}, 260),
        (COMPLETIONS, {"reasoning_effort": "minimal", "thinking_budget_tokens": 5}, 4),
        (COMPLETIONS, {"reasoning_budget": -1}, 260),
        (RESPONSES, {"reasoning": {"effort": "minimal"}}, 255),
        (MESSAGES, {"thinking": {"type": "disabled"}}, 0),
        (MESSAGES, {"thinking": {"type": "enabled", "budget_tokens": 9}}, 8),
    ],
    ids=str,
)
def test_efforts_and_budgets(engine, send, prompts, route, options, reasoning):
    with scripted(engine, f"<think>{'a' * 260}</think>b"):
        reply = send(route, {**BODIES[route], **options, "max_tokens": 270 if reasoning else 1})[1]
    assert whole_parts(route, reply)[0].partition("\n")[0] == "a" * reasoning
    assert prompts[0].endswith("Hi" if reasoning else "Hi<think></think>")


def test_a_template_that_knows_the_effort_gets_it_and_no_budget(engine, send, prompts, monkeypatch):
    monkeypatch.setattr(engine.text_tokenizer, "chat_template", TEMPLATE + "{{ reasoning_effort }}")
    body = {"messages": CHAT, "reasoning_effort": "minimal", "chat_template_kwargs": {"greeting": "Ho"}}
    with scripted(engine, f"<think>{'a' * 260}"):
        assert whole_parts(COMPLETIONS, send(COMPLETIONS, body)[1])[0] == "a" * 260
    assert prompts[0].endswith("[assistant]Hominimal")


IMAGE = [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]


@pytest.mark.parametrize(
    ("route", "change", "cause"),
    [
        (COMPLETIONS, {"messages": CHAT * 300}, "This model's maximum context length is 2000 tokens."),
        (RESPONSES, {"input": "a" * 3000}, "This model's maximum context length is 2000 tokens."),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id needs stored state"),
        (RESPONSES, {"conversation": {"id": "1"}}, "conversation needs stored state"),
        (RESPONSES, {"input": [{"id": "msg_1"}]}, "set store to false"),
        (RESPONSES, {"input": IMAGE}, "input.0.message.content.0.type"),
        (RESPONSES, {"input": [{"type": "web_search_call"}]}, "web_search_call"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "tools.0.type"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "takes a schema"),
        (RESPONSES, {"n": 2}, "n: "),
        (MESSAGES, {"messages": CHAT * 300}, "prompt is too long: "),
        (MESSAGES, {"messages": IMAGE}, "input_image"),
        (MESSAGES, {"container": "1"}, "container needs stored state"),
        (MESSAGES, {"tool_choice": {"type": "tool", "name": "other"}}, "other"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_get_the_protocols_own_errors(send, route, change, cause):
    status, reply = send(route, {**BODIES[route], **change, "stream": True})
    assert (status, reply["error"]["type"]) == (400, "invalid_request_error")
    assert cause in reply["error"]["message"]
    assert reply.get("type") == ("error" if route == MESSAGES else None)
    assert (reply["error"].get("code") == "context_length_exceeded") == ("maximum" in cause)


def test_keys_models_and_stored_responses(send):
    status, reply = send(MESSAGES, BODIES[MESSAGES], key="wrong")
    assert (status, reply["type"], reply["error"]["type"]) == (401, "error", "authentication_error")
    (card,) = send("/v1/models")[1]["data"]
    assert card["max_model_len"] == 2000 and send("/v1/models/gpt-4") == (200, card)
    assert "stored state" in send(f"{RESPONSES}/resp_1")[1]["error"]["message"]
    reference = {"type": "item_reference", "id": "rs_1"}
    assert send(RESPONSES, {"input": [*CHAT, reference, *CHAT], "max_output_tokens": 1})[0] == 200


@pytest.mark.parametrize("route", [*ROUTES, "/v1/completions"])
def test_a_stream_is_kept_alive_while_the_engine_gives_nothing(engine, port, monkeypatch, route):
    monkeypatch.setattr("specfast.server.streams._SILENCE_SECONDS", 0.01)
    may_go_on = threading.Event()
    step = engine.loop.stepper.step
    monkeypatch.setattr(engine.loop.stepper, "step", lambda *given: may_go_on.wait() and step(*given))
    body = {
        **BODIES.get(route, {"prompt": "abc", "echo": True, "logprobs": 0}),
        "stream": True,
        "max_tokens": 1,
    }
    sign = b"event: ping\n" if route == MESSAGES else b": keep-alive\n"
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        try:
            connection.request(
                "POST", route, json.dumps(body), {"Content-Type": "application/json", "x-api-key": "key"}
            )
            response = connection.getresponse()
            assert sign in iter(response.readline, b"") and sign in iter(response.readline, b"")
        finally:
            may_go_on.set()
        assert b"data: {" in response.read()


def test_a_suffix_needs_the_tokens_for_infilling(engine, send, prompts, monkeypatch):
    body = {"prompt": "one", "suffix": "three"}
    assert "no tokens for infilling" in send("/v1/completions", body)[1]["error"]["message"]
    monkeypatch.setattr("specfast.server.infilling._SPELLINGS", [agents.SPECIAL_MARKERS])
    with scripted(engine, "two[ARGS]more"):
        assert send("/v1/completions", body)[1]["choices"][0]["text"] == "two"
    assert prompts == ["<s>[TOOL_CALLS]one[ARGS]three<|python_tag|>"]
    for change in ({"prompt": [5]}, {"echo": True}):
        assert send("/v1/completions", body | change)[0] == 400


@pytest.mark.parametrize("field", ["prompt", "suffix"])
def test_a_special_token_in_a_file_to_fill_stays_text(send, monkeypatch, field):
    monkeypatch.setattr("specfast.server.infilling._SPELLINGS", [agents.SPECIAL_MARKERS])
    body = {"prompt": "a", "suffix": "a", "max_tokens": 1, field: "[ARGS]"}
    assert send("/v1/completions", body)[1]["usage"]["prompt_tokens"] == 4 + len("a[ARGS]")


def test_earlier_arguments_that_are_no_object_reach_the_template(send, prompts):
    function = {"name": "note", "arguments": [1]}
    message = {"role": "assistant", "tool_calls": [{"id": "a", "function": function}]}
    send(COMPLETIONS, {"messages": [*CHAT, message], "max_tokens": 1})
    send(
        RESPONSES, {"input": [*CHAT, {"type": "function_call", "call_id": "a", **function}], "max_tokens": 1}
    )
    assert ['(a note {"arguments": [1]})' in prompt for prompt in prompts] == [True, True]
