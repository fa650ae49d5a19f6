import os
import sys
from types import SimpleNamespace
from unittest.mock import patch
from weakref import WeakSet

import pytest
import torch

os.environ["SPECFAST_CACHE_GB"] = "0"  # Tests leave nothing in the user's cache folder.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # before anything imports Triton

from specfast import cli
from specfast.engine.stepper import RETRY_WARNING
from specfast.runtime.model_runner import ModelRunner
from specfast.runtime.target import Target
from specfast.utils.logging import log
from tests import agents, tiny


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device, and PyTorch finds none")


@pytest.fixture(scope="session")
def target(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("target"))


@pytest.fixture(scope="session")
def draft(tmp_path_factory, target):
    return tiny.variant(target, tmp_path_factory.mktemp("draft") / "model", tiny.blur)


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    return agents.save_model(tmp_path_factory.mktemp("agent"))


@pytest.fixture(scope="session")
def agent(tmp_path_factory, agent_model):
    draft = tiny.variant(agent_model, tmp_path_factory.mktemp("agent") / "draft", tiny.blur)
    with tiny.core(agent_model, draft=draft, device="cpu") as engine:
        yield engine


@pytest.fixture(autouse=True)
def retries():
    """Lists the rounds that failed and were retried request by request.

    A retry would hide a batching bug, so it fails the test unless the test takes it off this list.
    """
    found, warning = [], log.warning

    def recording(message, *arguments):
        found.extend(arguments if message == RETRY_WARNING else ())
        warning(message, *arguments)

    with patch.object(log, "warning", recording):
        yield found
    assert not found, f"a round failed and was retried, after {found}"


@pytest.fixture
def always_planning():
    """Keeps "auto" drafting on tiny models, whose passes are too short to repay the planner's time.

    A test needs this if it asserts that "auto" has drafted, which otherwise depends on the machine's speed.
    """
    with patch("specfast.planning.host._ALLOWANCE", 1e9):
        yield


@pytest.fixture
def no_history():
    """Keeps lookup from copying the plain answer that a test has just made, which would idle the drafter."""
    with patch("specfast.drafters.ngram.History.add"):
        yield


@pytest.fixture
def simulated_clock(monkeypatch):
    """Makes the planner's decisions repeatable, in the CPU engines that the test goes on to make.

    Time passes only in a model's passes, and a draft model's take a fifth as long as the target's.
    """
    clock = SimpleNamespace(now=0.0)
    clock.perf_counter = lambda: clock.now
    replay = ModelRunner.replay
    init = Target.__init__
    targets = WeakSet()

    def timed_replay(runner, rows):
        replay(runner, rows)
        clock.now += (1 + int(runner.decoder.batch.count) / 16) * (1 if runner.decoder in targets else 0.2)

    def noting_init(target, decoder, pool):
        init(target, decoder, pool)
        targets.add(decoder)

    monkeypatch.setattr(ModelRunner, "replay", timed_replay)
    monkeypatch.setattr(Target, "__init__", noting_init)
    monkeypatch.setattr("specfast.backends.queue.Queue.mark", lambda queue: clock.now)
    monkeypatch.setattr("specfast.planning.planner.time", clock)


@pytest.fixture(params=[False, True], ids=["in turn", "overlapping"])
def overlapping(request, monkeypatch):
    """Runs a test twice: the second time, rounds are launched ahead and delivered late, as on a GPU."""
    monkeypatch.setattr("specfast.backends.queue.Queue.asynchronous", request.param)


@pytest.fixture
def specfast_command(monkeypatch, capsys):
    """Runs the command in this process, checks its exit status, and returns what it printed."""

    def run(*arguments, status):
        monkeypatch.setattr(sys, "argv", ["specfast", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        assert exit.value.code == status
        return capsys.readouterr()

    return run


@pytest.fixture(scope="session")
def shared_engine(target, draft):
    with tiny.core(target, draft=draft, device="cpu", prefix_cache=False) as engine:
        yield engine


@pytest.fixture
def engine(shared_engine):
    """It is shared, so each test also shows that the ones before it left the engine whole."""
    yield shared_engine
    assert tiny.pages_in_use(shared_engine) == 0
