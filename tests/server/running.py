"""`specfast serve` as a process on loopback."""

import http.client
import json
import os
import re
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest

from tests import tiny

openai = pytest.importorskip("openai")
pytest.importorskip("fastapi")

KEY = "sesame"
HEADERS = {"Content-Type": "application/json", "Authorization": f"Bearer {KEY}"}


class Server:
    def __init__(self, process, log, model):
        self.process, self.log, self.model = process, log, str(model)
        until(lambda: process.poll() is not None or "/v1" in log.read_text(), seconds=180)
        found = re.search(r"http://127\.0\.0\.1:(\d+)/v1", log.read_text())
        assert found, log.read_text()
        self.port, self.client = int(found[1]), openai.OpenAI(base_url=found[0], api_key=KEY, max_retries=0)

    def send(self, body=None, path="/v1/completions", headers=HEADERS, method=None):
        """Returns the connection, with the answer unread."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)
        data = json.dumps(body) if isinstance(body, dict) else body
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def ask(self, *arguments, **more):
        connection = self.send(*arguments, **more)
        response = connection.getresponse()
        data = response.read()
        connection.close()
        return response.status, json.loads(data) if "json" in response.headers[
            "Content-Type"
        ] else data.decode()

    def metric(self, name):
        found = re.search(
            rf"^(?:specfast_)?{re.escape(name)} (\S+)", self.ask(path="/metrics")[1], re.MULTILINE
        )
        return float(found[1]) if found else 0

    def refuses_connections(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) != 0

    def idle(self):
        return not any(map(self.metric, ("sequences_running", "sequences_waiting", "cache_pages_held")))


def until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)


@contextmanager
def serving(folder, model, *flags, launcher=()):
    command = [
        sys.executable,
        *launcher,
        "-m",
        "specfast",
        "serve",
        model,
        "--port=0",
        "--device=cpu",
        *flags,
    ]
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env={**os.environ, "SPECFAST_API_KEY": KEY}
        )
    try:
        yield Server(process, folder / "log", model)
    finally:
        process.terminate()
        try:
            process.wait(40)
        finally:
            process.kill()
    tiny.assert_no_retry((folder / "log").read_text())


@contextmanager
def serving_here(engine, defaults=None, **access):
    """Runs the server in this process, where a test can patch it, and gives its port."""
    from specfast.server.access import Access
    from specfast.server.run import _Server, bind
    from specfast.server.service import Service

    with bind("127.0.0.1", 0) as bound:
        server = _Server(Service(engine, "tiny", defaults or {}, 8), Access(**access), grace=0)
        port = bound.getsockname()[1]
        listening = threading.Thread(target=server.run, args=([bound],))
        rounds = threading.Thread(target=engine.loop.run_until, args=(lambda: not listening.is_alive(),))
        listening.start()
        rounds.start()
        try:
            until(lambda: server.started)
            yield port
        finally:
            server.should_exit = True
            listening.join()
            rounds.join()
