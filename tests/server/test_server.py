"""The official client, and some rude ones, against a real server."""

import json
import random
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

from specfast import Engine, SpecfastError
from tests import tiny
from tests.distributed.test_tensor_parallel import free_port
from tests.server.running import HEADERS, openai, serving, until

ChatCompletion, ChatCompletionChunk = openai.types.chat.ChatCompletion, openai.types.chat.ChatCompletionChunk
Completion = openai.types.Completion
CHAT = [{"role": "system", "content": "be brief"}, {"role": "user", "content": "a secret, twice: a secret"}]
ENDLESS = {"prompt": "a", "max_tokens": 10**6, "ignore_eos": True}  # as long as any test here waits


@pytest.fixture(scope="module")
def model(tmp_path_factory, target):
    return tiny.variant(target, tmp_path_factory.mktemp("long") / "model", max_position_embeddings=100_000)


@pytest.fixture(scope="module")
def _server(tmp_path_factory, model):
    flags = f"--draft={model}", "--speculate=3", "--max-batch=3", "--max-queue=2", "--threads=1"
    with serving(tmp_path_factory.mktemp("server"), model, *flags) as server:
        yield server
        assert "secret" not in server.log.read_text() and "Traceback" not in server.log.read_text()


@pytest.fixture
def server(_server):
    yield _server
    until(_server.idle)
    assert _server.metric('responses_total{status="500"}') == 0


def test_chat_equals_the_library_streamed_or_not(server, engine):
    shared = {
        "temperature": 0.8,
        "top_p": 0.9,
        "presence_penalty": 0.5,
        "frequency_penalty": 0.2,
        "stop": "xy",
    }
    expected = [
        engine.generate(CHAT, max_new_tokens=30, seed=seed, logit_bias={70: 2}, **shared) for seed in (7, 8)
    ]
    parts = [{"role": "developer", "content": [{"type": "text", "text": "be brief"}]}, CHAT[1]]
    ask = {"model": server.model, "n": 2, "seed": 7, "logit_bias": {"70": 2}, **shared}

    whole = server.client.chat.completions.create(messages=CHAT, max_tokens=30, **ask)
    found = [(choice.index, choice.message.content, choice.finish_reason) for choice in whole.choices]
    assert found == [(index, each.text, each.finish_reason) for index, each in enumerate(expected)]

    options = {"stream": True, "stream_options": {"include_usage": True}, "max_completion_tokens": 30}
    *events, last = server.client.chat.completions.create(messages=parts, **options, **ask)
    for index, each in enumerate(expected):
        own = [event.choices[0] for event in events if event.choices[0].index == index]
        assert "".join(choice.delta.content for choice in own) == each.text
        assert [choice.finish_reason for choice in own] == [None] * (len(own) - 1) + [each.finish_reason]
        assert own[0].delta.role == "assistant"
    for usage in (whole.usage, last.usage):
        assert usage.prompt_tokens == len(expected[0].prompt_token_ids)
        assert usage.completion_tokens == sum(len(each.token_ids) for each in expected)
        assert usage.completion_tokens_details.accepted_prediction_tokens > 0
    assert last.choices == [] and last.usage.prompt_tokens_details.cached_tokens >= 48

    again = [*CHAT, whole.choices[0].message.model_dump(), CHAT[1]]  # with its nulls
    assert server.client.chat.completions.create(model=server.model, messages=again, max_tokens=1).choices


@pytest.mark.parametrize("prompt", ["hello", [5, 6], ["a", "b"], [[5], [6, 7]]], ids=str)
def test_completions(server, engine, prompt):
    expected = engine.generate(prompt, max_new_tokens=16, logprobs=2)
    expected = expected if isinstance(expected, list) else [expected]
    ask = {"model": server.model, "prompt": prompt, "temperature": 0, "logprobs": 2}
    for choice, each in zip(server.client.completions.create(**ask).choices, expected, strict=True):
        assert choice.text == each.text
        assert choice.logprobs.token_logprobs == [p.logprob for p in each.logprobs if p.token_id != tiny.EOS]
        assert {len(top) for top in choice.logprobs.top_logprobs} == {2}
    events = [event.choices[0] for event in server.client.completions.create(**ask, stream=True)]
    assert "".join(choice.text for choice in events if choice.index == 0) == expected[0].text


def test_chat_logprobs_have_the_bytes_of_split_characters(server, engine):
    bias = dict.fromkeys(engine.tokenizer.encode("€", add_special_tokens=False), 50)
    expected = engine.generate(CHAT, max_new_tokens=9, logprobs=3, logit_bias=bias, frequency_penalty=2)
    ask = {"messages": CHAT, "max_tokens": 9, "logit_bias": bias, "frequency_penalty": 2, "top_p": 0}
    ask |= {"model": server.model, "logprobs": True, "top_logprobs": 3}
    entries = server.client.chat.completions.create(**ask).choices[0].logprobs.content
    assert {byte for entry in entries for byte in entry.bytes} == set("€".encode())
    assert [[top.logprob for top in e.top_logprobs] for e in entries] == [
        [*p.top.values()] for p in expected.logprobs
    ]
    events = server.client.chat.completions.create(**ask, stream=True)
    assert [entry for event in events for entry in event.choices[0].logprobs.content] == entries


def test_replies_have_openais_types_and_the_stream_helper_rebuilds_them(server, engine):
    bias = {str(token): 99 for token in engine.tokenizer.encode("xyzw", add_special_tokens=False)}
    ask = {"model": server.model, "n": 3, "seed": 1, "max_tokens": 40, "stop": "xy", "logit_bias": bias}
    ask |= {"temperature": 2}
    chat = {**ask, "messages": CHAT, "logprobs": True, "top_logprobs": 2}
    whole = ChatCompletion.model_validate(server.ask(chat, "/v1/chat/completions")[1], strict=True)
    assert "stop" in {choice.finish_reason for choice in whole.choices}
    for choice in whole.choices:
        assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content

    for line in server.ask({**chat, "stream": True}, "/v1/chat/completions")[1].split("\n\n")[:-2]:
        ChatCompletionChunk.model_validate_json(line.removeprefix("data: "), strict=True)
    with server.client.chat.completions.stream(**chat) as stream:
        rebuilt = stream.until_done().current_completion_snapshot
    for one, other in zip(rebuilt.choices, whole.choices, strict=True):
        assert (one.message.content, one.logprobs.content) == (other.message.content, other.logprobs.content)

    text = Completion.model_validate(server.ask({**ask, "prompt": "a", "logprobs": 1})[1], strict=True)
    for choice in text.choices:
        assert "".join(choice.logprobs.tokens) == choice.text
        assert choice.logprobs.text_offset == [*range(len(choice.text))]


def test_fields_that_cannot_change_the_answer_are_taken(server, engine):
    messages = [*CHAT, {"role": "assistant", "content": None, "tool_calls": []}, CHAT[1]]
    idle = {"tools": [{"type": "function"}], "tool_choice": "none", "store": True, "metadata": {"a": "b"}}
    idle |= {
        "response_format": {"type": "text"},
        "best_of": 1,
        "n": 2,
        "top_k": -1,
        "stop": "",
        "unheard_of": 1,
    }
    for _ in range(2):
        body = {"messages": messages, "max_tokens": 9, "temperature": 0, **idle}
        status, answer = server.ask(body, "/v1/chat/completions")
        assert status == 200, answer
    assert answer["choices"][0]["message"]["content"] == engine.generate(messages, max_new_tokens=9).text
    assert re.findall("unknown field (.*) in", server.log.read_text()) == ["'unheard_of'"]


def test_the_key_guards_all_but_health(server):
    assert [model.id for model in server.client.models.list()] == [server.model]
    assert server.ask(path="/health", headers={}) == (200, {"status": "ok"})
    for path in ("/v1/models", "/metrics", "/nothing", "/health/"):
        for headers in ({}, {"Authorization": "Bearer sésame"}):
            assert server.ask(path=path, headers=headers)[0] == 401
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").completions.create(model=server.model, prompt="a")


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
BAD = [
    ({"tools": [{"type": "function"}]}, 400, "each of tools"),
    ({"response_format": {"type": "json_schema"}}, 400, "needs a json_schema"),
    ({"response_format": {"type": "json_object"}, "guided_regex": "a"}, 400, "do not go together"),
    ({"structured_outputs": {"regex": "(a"}}, 400, "the grammar cannot be used"),
    ({"echo": True}, 400, "echo is not supported"),
    ({"messages": IMAGE}, 400, "only text parts"),
    ({"messages": [{"role": "robot", "content": "a"}]}, 400, "role"),
    ({"messages": []}, 400, "messages"),
    (
        {"messages": [{"role": "user", "content": "secret" * 20_000}]},
        400,
        "maximum context length is 100000 tokens",
    ),
    ({"min_tokens": -5}, 400, "min_tokens"),
    ({"best_of": 3}, 400, "best_of is not supported"),
    ({"reasoning_effort": "utmost"}, 400, "reasoning_effort"),
    ({"n": 17}, 400, "n: "),
    ({"n": True}, 400, "n: "),
    ({"stop": ["a"] * 17}, 400, "stop"),
    ({"stop": "a" * 257}, 400, "stop"),
    ({"max_tokens": 0}, 400, "max_tokens"),
    ({"temperature": "1"}, 400, "temperature"),
    ({"top_k": -5}, 400, "top_k"),
    ({"logit_bias": {"999": 1}}, 400, "token id"),
    ({"stop_token_ids": [1] * 1025}, 400, "stop_token_ids"),
    ({"logit_bias": dict.fromkeys(map(str, range(1025)), 0)}, 400, "more than 1024"),
    ({"top_logprobs": 2}, 400, "needs logprobs"),
    ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, 400, "no variable"),
    *(
        (raw, 400, "not JSON")
        for raw in (b"{", b'{"seed": NaN}', b'{"user": "\\ud800"}', b"[" * 9999, b"\xff")
    ),
    (b"[]", 400, "the body"),
]


def test_bad_requests_get_openais_errors(server):
    for change, status, cause in BAD:
        body = {"messages": CHAT, **change} if isinstance(change, dict) else change
        found, answer = server.ask(body, "/v1/chat/completions")
        assert (found, set(answer["error"])) == (status, {"message", "type", "param", "code"}), answer
        assert cause in answer["error"]["message"]
    for prompt in ("", [], [[]], [999], [1, "a"], ["a"] * 17, None):
        assert server.ask({"prompt": prompt})[0] == 400
    assert server.ask({"prompt": "a"}, headers={**HEADERS, "Content-Type": "text/plain"})[0] == 400
    assert server.ask(path="/v1/completions")[0] == 405 and "error" in server.ask(path="/v1/embeddings")[1]


def test_a_large_body_is_refused_unread(server):
    assert server.ask(b"", headers={**HEADERS, "Content-Length": str(10**9)})[0] == 413
    assert server.ask(iter([b" " * (1 << 20)] * 4 + [b"{}"]))[0] == 413  # in chunks, with no length


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_and_clients_that_leave(server, stream):
    clients = [server.send({**ENDLESS, "stream": stream}) for _ in range(5)]
    until(lambda: (server.metric("sequences_running"), server.metric("sequences_waiting")) == (3, 2))
    with pytest.raises(openai.RateLimitError):
        server.client.completions.create(model=server.model, prompt="a")
    before = server.metric("generated_tokens_total")
    for client in clients:
        client.close()
    until(server.idle)
    assert server.metric("generated_tokens_total") == before  # none of them ran to its end


def test_a_client_that_does_not_read_holds_nobody_up(server):
    before = server.metric("generated_tokens_total")
    client = server.send({**ENDLESS, "max_tokens": 1500, "n": 3, "logprobs": 20, "stream": True})
    client.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    until(lambda: server.metric("generated_tokens_total") == before + 4500)
    assert server.ask({"prompt": "a"})[0] == 200
    client.close()


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_sigterm_lets_requests_finish_within_a_bound(tmp_path, model, engine, ranks):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", f"--master-port={free_port()}"] * (
        ranks > 1
    )
    with serving(tmp_path, model, "--grace=6", f"--tensor-parallel={ranks}", launcher=launcher) as server:
        endless = server.send(ENDLESS)
        until(lambda: server.metric("sequences_running"))
        ask = {"model": server.model, "prompt": "a", "max_tokens": 60, "temperature": 0, "stream": True}
        events = server.client.completions.create(**ask)
        server.process.send_signal(signal.SIGTERM)
        assert (
            "".join(event.choices[0].text for event in events) == engine.generate("a", max_new_tokens=60).text
        )
        assert endless.getresponse().status == 503
        assert server.process.wait(60) == 0 or ranks > 1  # torchrun reports the signal itself
        assert "specfast: error" not in server.log.read_text()


@pytest.mark.parametrize("signals", [[signal.SIGINT] * 2, tiny.slow([signal.SIGHUP])], ids=str)
def test_a_request_in_any_state_ends_with_a_503(tmp_path, model, signals):
    grace = 600 if len(signals) > 1 else 0
    with serving(tmp_path, model, f"--grace={grace}", "--max-batch=2", "--threads=1") as server:
        running, streaming = server.send(ENDLESS), server.send({**ENDLESS, "stream": True})
        until(lambda: server.metric("sequences_running") == 2)
        uploading = server.send(b"{", headers={**HEADERS, "Content-Length": "99"})
        waiting = server.send(ENDLESS)
        until(lambda: server.metric("sequences_waiting") == 1)
        for number in signals:
            server.process.send_signal(number)
            until(server.refuses_connections)
        assert [each.getresponse().status for each in (running, uploading, waiting)] == [503] * 3
        *_, error, done, _ = streaming.getresponse().read().decode().split("\n\n")
        assert "shutting down" in error and done == "data: [DONE]"
        assert server.process.wait(60) == 0 and "Traceback" not in server.log.read_text()


@pytest.mark.parametrize("refusing", [False, True], ids=["idle", "refusing"])
def test_a_signal_that_does_not_wake_the_main_thread_stops_the_server(target, caplog, refusing):
    """One that comes just as the main thread falls asleep is as silent as one that another thread gets."""
    from specfast.server.access import Access  # These need the optional packages.
    from specfast.server.run import bind, serve

    engine, main, stopped = tiny.core(target, device="cpu"), threading.get_ident(), threading.Event()

    def stop():
        until(lambda: "serving tiny" in caplog.text)
        if refusing:
            engine.close()
        time.sleep(0.3)
        until(lambda: sys._current_frames()[main].f_code.co_name == "wait")
        signal.raise_signal(signal.SIGTERM)
        if not stopped.wait(60):
            signal.pthread_kill(main, signal.SIGTERM)
            pytest.fail("the signal was lost")

    with bind("127.0.0.1", 0) as bound, ThreadPoolExecutor(1) as thread:
        stopping = thread.submit(stop)
        with pytest.raises(SpecfastError, match="closed") if refusing else nullcontext():
            serve(engine, "tiny", bound, {}, Access(), max_queue=1, grace=0)
        stopped.set()
        stopping.result()


def test_a_port_in_use_is_named_before_the_model_loads():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [sys.executable, "-m", "specfast", "serve", "/no/model", f"--port={taken.getsockname()[1]}"]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "cannot listen on 127.0.0.1" in done.stderr


def soak(server, solo, count, clients=32):
    """A tenth of the requests are malformed, and a tenth are dropped midway. Returns the server's memory
    after each quarter."""
    cases = [
        {"prompt": "the same long opening, " * (i % 4) + str(i), "seed": i, "temperature": i % 3 / 2}
        for i in range(60)
    ]
    expected = [solo.generate(max_new_tokens=24, speculate=0, **case).text for case in cases]

    def one(number):
        rng = random.Random(number)
        index, stream = rng.randrange(len(cases)), rng.random() < 0.5
        if number % 10 == 0:
            change, status, _ = rng.choice(BAD)
            body = {"messages": CHAT, **change} if isinstance(change, dict) else change
            assert server.ask(body, "/v1/chat/completions")[0] == status
        elif number % 10 == 1:
            client = server.send({**cases[index], "max_tokens": 200, "ignore_eos": True, "stream": True})
            response = client.getresponse()
            assert response.readline().startswith(b"data: {")
            response.close(), client.close()
        else:
            status, answer = server.ask({**cases[index], "max_tokens": 24, "stream": stream})
            events = [json.loads(line[6:]) for line in answer.split("\n\n")[:-2]] if stream else [answer]
            assert (status, "".join(event["choices"][0]["text"] for event in events)) == (
                200,
                expected[index],
            )

    memory = []
    with ThreadPoolExecutor(clients) as threads:
        for quarter in range(4):
            list(threads.map(one, range(quarter * count // 4, (quarter + 1) * count // 4)))
            until(server.idle)
            memory.append(server.metric("process_resident_memory_bytes"))
    assert server.metric('responses_total{status="500"}') == 0 and "Traceback" not in server.log.read_text()
    return memory


@pytest.mark.slow
def test_a_soak(tmp_path, target, draft, monkeypatch):
    # Otherwise glibc keeps freed memory for each thread, which would look like a leak.
    monkeypatch.setenv("MALLOC_ARENA_MAX", "1")
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", "131072")
    with serving(tmp_path, target, f"--draft={draft}", "--cache-tokens=700", "--threads=1") as server:
        memory = soak(server, Engine(target, draft=None, device="cpu"), 2000)
    assert memory[3] - memory[1] < 20e6
