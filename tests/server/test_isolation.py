"""One client can neither read another's text nor hold the server up. The server runs in this process."""

import http.client
import json
import os
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from specfast.text import sandbox
from tests import tiny
from tests.server.running import serving_here, until

CHAT = [{"role": "user", "content": "a secret"}]
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def port(tmp_path_factory, target):
    model = tiny.variant(target, tmp_path_factory.mktemp("sampling") / "model", max_position_embeddings=4000)
    (model / "generation_config.json").write_text('{"do_sample": true, "top_k": 1, "eos_token_id": 2}')
    access = {"keys": ["one", "two"], "origins": ["https://page.test"], "hosts": ["llm.test"]}
    with (
        tiny.core(model, draft="lookup", device="cpu", threads=1) as engine,
        serving_here(engine, **access) as port,
    ):
        yield port


@pytest.fixture
def ask(port):
    def post(body, path="/v1/completions", key="one", peer="127.0.0.1", **headers):
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection("127.0.0.1", port, 60, (peer, 0))) as connection:
            connection.request(
                "POST", path, json.dumps(body), {**JSON, "Authorization": f"Bearer {key}", **headers}
            )
            response = connection.getresponse()
            return response.status, json.loads(response.read())

    return post


SALTED, KEYED = {"cache_salt": "s"}, {"prompt_cache_key": "k"}


@pytest.mark.parametrize(
    ("first", "second", "client", "pages", "answers"),
    [
        ({}, {}, {}, True, False),
        (SALTED, SALTED, {}, True, True),
        (KEYED, KEYED, {}, True, True),
        (KEYED, {}, {}, True, False),
        (KEYED, {"prompt_cache_key": "other"}, {}, True, False),
        (SALTED, {}, {}, False, False),
        (SALTED, {"cache_salt": "other"}, {}, False, False),
        (SALTED, SALTED, {"key": "two"}, False, False),
        (KEYED, KEYED, {"peer": "127.0.0.2"}, False, False),
        (KEYED, KEYED, {"peer": "127.0.0.2", "X_Forwarded_For": "127.0.0.1"}, False, False),
    ],
)
def test_who_shares_pages_and_answers(ask, request, first, second, client, pages, answers):
    own = request.node.callspec.indices["first"]
    body = {"prompt": list(range(10 + own, 50 + own)), "speculate": 4, "ignore_eos": True}
    body |= {"temperature": 2, "top_k": -1, "seed": 1}
    assert ask(body | first)[0] == 200
    usage = ask(body | second, **client)[1]["usage"]
    assert (usage["prompt_tokens_details"]["cached_tokens"] > 0) == pages
    assert (usage["completion_tokens_details"]["accepted_prediction_tokens"] > 4) == answers


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        *(({"Host": host}, 200) for host in ("localhost:1", "[::1]:1", "127.0.0.9", "LLM.test")),
        *(({"Host": host}, 403) for host in ("other.test", "localhost.other.test", "127.0.0.1.other.test:1")),
        ({"Origin": "https://page.test"}, 200),
        ({"Host": "llm.test", "Origin": "https://llm.test"}, 200),
        *(({"Origin": origin}, 403) for origin in ("https://other.test", "null")),
        ({"Host": "other.test", "Origin": "http://other.test"}, 403),
    ],
)
def test_hosts_and_origins(ask, headers, status):
    assert ask({"prompt": "a", "max_tokens": 1}, **headers)[0] == status


def test_beyond_loopback_any_host_is_answered_unless_some_are_named():
    from starlette.datastructures import Headers

    from specfast.server.access import Access
    from specfast.server.errors import ApiError

    Access(on_loopback=False).check_site(foreign := Headers({"host": "other.test"}))
    with pytest.raises(ApiError, match="--allow-host"):
        Access(hosts=["llm.test"], on_loopback=False).check_site(foreign)


def texts(ask, **body):
    status, answer = ask({"prompt": "a", "ignore_eos": True, **body})
    assert status == 200, answer
    return [choice["text"] for choice in answer["choices"]]


def test_sampling_is_the_checkpoints_where_the_request_is_silent(ask):
    assert len(set(texts(ask, n=4))) == 1
    assert len(set(texts(ask, n=4, top_k=-1))) == 4
    assert texts(ask, top_k=0, seed=-1) != texts(ask, top_k=0, seed=-1)


SEVEN = {"const": 7}


@pytest.mark.parametrize(
    "spelling",
    [
        {"grammar": 'root ::= "7"'},
        {"ebnf": 'root ::= "7"'},
        {"regex": "7"},
        {"json_schema": SEVEN},
        {"json_schema": json.dumps(SEVEN)},
        {"response_format": {"type": "json_object", "schema": SEVEN}},
        {"response_format": {"type": "json_schema", "schema": SEVEN}},
        {"regex": "7+", "n_predict": 1, "min_new_tokens": 1, "typical_p": 1, "mirostat": 0, "grammar": ""},
        {"regex": "78", "stop_sequences": ["8"], "repeat_last_n": 64},
    ],
    ids=str,
)
def test_other_servers_spellings_are_met(ask, spelling):
    assert texts(ask, **spelling) == ["7"]


@pytest.mark.parametrize(
    ("spelling", "cause"),
    [
        ({"typical_p": 0.5}, "typical_p is not supported"),
        ({"options": {"temperature": 0}}, "options is not supported"),
        ({"reasoning": {"effort": "low"}}, "reasoning is not supported"),
        ({"repeat_penalty": 1.1, "repeat_last_n": 64}, "repeat_last_n is not supported"),
        ({"guidedRegex": "a"}, "is spelled guided_regex"),
        ({"maxTokens": 5}, "is spelled max_tokens"),
        ({"max_tokens": 5, "n_predict": 6}, "contradicts"),
        ({"guided_regex": "a", "structured_outputs": {"regex": "b"}}, "contradicts"),
        ({"response_format": {"type": "json_schema", "json_schema": SEVEN}}, "const is not supported"),
        ({"response_format": {"type": "text", "schema": SEVEN}}, "a schema too many"),
        ({"structured_outputs": {"pattern": "a"}}, "pattern is not supported"),
        ({"prompt": [5] * 2400, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 0}, "echoed tokens"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_what_cannot_be_met_is_refused(ask, spelling, cause):
    status, answer = ask({"prompt": "a", **spelling})
    assert status == 400 and cause in answer["error"]["message"]


def test_log_probabilities_and_detokenized_ids_are_bounded(ask, monkeypatch):
    monkeypatch.setattr("specfast.server.service._MOST_LOGPROBS", 60)
    _, answer = ask({"prompt": "a", "n": 2, "logprobs": 2, "ignore_eos": True})
    assert answer["usage"]["completion_tokens"] == 20 and answer["choices"][0]["finish_reason"] == "length"
    assert ask({"tokens": [5] * (2**18 + 1)}, "/detokenize")[0] == 400


def test_each_choice_has_the_whole_echo(ask):
    _, answer = ask({"prompt": ["ab", "cd"], "n": 2, "echo": True, "logprobs": 0, "regex": "x"})
    found = ["".join(choice["logprobs"]["tokens"]) for choice in answer["choices"]]
    assert found == ["<s>abx</s>"] * 2 + ["<s>cdx</s>"] * 2


def test_every_failure_has_its_reason_in_the_log_and_no_text(ask, port, caplog):
    invalid = {"json_schema": {"const": "secret", "not": {"type": "string"}}}
    status, answer = ask({"messages": CHAT, **invalid}, "/v1/chat/completions")
    assert (status, answer["error"]["code"], answer["error"]["text"]) == (422, "invalid_answer", '"secret"')
    ask({}, "/v1/nothing%0Aforged")
    ask({"prompt": "secret", "top_p": 7})
    ask({}, key="wrong")
    ask({}, Host="other.test")
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        body = json.dumps({"prompt": "a", "stream": True, **invalid})
        connection.request("POST", "/v1/completions", body, {**JSON, "Authorization": "Bearer one"})
        assert b"invalid_answer" in connection.getresponse().read()
    reasons = "422 in", r"nothing\nforged 404", "top_p", "key is missing", "--allow-host", ": 422 the answer"
    until(lambda: all(reason in caplog.text for reason in reasons))
    assert "secret" not in caplog.text


def head(length):
    lines = (
        "POST /tokenize HTTP/1.1",
        "Host: localhost",
        "Authorization: Bearer one",
        "Content-Type: application/json",
    )
    return "\r\n".join([*lines, f"Content-Length: {length}", "", ""]).encode()


@pytest.mark.parametrize(
    ("sent", "reply"),
    [(b"", b""), (b"POST /tok", b""), (head(2) + b"{}POST /tok", b"400"), (head(9) + b"{", b"408")],
)
def test_a_client_that_stops_sending_is_dropped(port, monkeypatch, sent, reply):
    monkeypatch.setattr("specfast.server.connections._IDLE_SECONDS", 0.3)
    monkeypatch.setattr("specfast.server.connections._UPLOAD_SECONDS", 0.3)
    with socket.create_connection(("127.0.0.1", port), timeout=60) as client:
        client.sendall(sent)
        assert client.makefile("rb").read()[9:12] == reply


def test_a_client_that_stops_reading_is_dropped(port, monkeypatch):
    from specfast.server.connections import Connection

    monkeypatch.setattr("specfast.server.connections._IDLE_SECONDS", 0.3)
    made, lost = Connection.connection_made, threading.Event()

    def with_a_small_buffer(connection, transport):
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        connection.connection_lost = lambda error: (Connection.connection_lost(connection, error), lost.set())
        made(connection, transport)

    monkeypatch.setattr(Connection, "connection_made", with_a_small_buffer)
    body = json.dumps({"prompt": "a" * 200_000}).encode()
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(head(len(body)) + body)
        assert lost.wait(60)


def test_unfinished_uploads_share_a_budget_that_small_requests_do_not_need(ask, port, monkeypatch):
    monkeypatch.setattr("specfast.server.connections._LARGE_BODIES", 150_000)
    large = {"prompt": "a", "user": "u" * 70_000}
    with socket.create_connection(("127.0.0.1", port)) as client:
        client.sendall(head(10**6) + b" " * 100_000)
        until(lambda: ask(large, "/tokenize")[0] == 429)
        assert ask({"prompt": "a"}, "/tokenize")[0] == 200
    until(lambda: ask(large, "/tokenize")[0] == 200)


def test_a_stderr_that_nobody_reads_blocks_neither_a_write_nor_the_exit():
    program = (
        "import sys; from specfast.server.stderr import never_blocking\n"
        "with never_blocking():\n"
        "    for _ in range(20_000): print('x' * 100, file=sys.stderr)"
    )
    reading, writing = os.pipe()
    with open(reading, "rb") as unread, open(writing, "wb") as stderr:
        assert subprocess.run([sys.executable, "-c", program], stderr=stderr, timeout=120).returncode == 0
        assert unread.readline() == b"x" * 100 + b"\n"


@pytest.mark.parametrize("stage", ["write_and_try", "violation"])
def test_others_are_answered_while_grammars_compile_or_answers_are_validated(ask, monkeypatch, stage):
    run, waiting, go_on = sandbox.run, threading.Event(), threading.Event()

    def held(seconds, function, *arguments):
        if function.__name__ == stage:
            waiting.set()
            assert go_on.wait(60)
        return run(seconds, function, *arguments)

    monkeypatch.setattr(sandbox, "run", held)
    large = {"prompt": "a", "user": "u" * 70_000}
    with ThreadPoolExecutor(1) as thread:
        constrained = thread.submit(ask, {**large, "json_schema": {"const": stage}})
        assert waiting.wait(60) and ask(large)[0] == 200 and not constrained.done()
        go_on.set()
        assert constrained.result()[0] == 200
