"""However requests overlap or end, each gets its own output and every page comes back."""

import gc
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest

from specfast import SpecfastError, Tree
from specfast.engine.output import OutputProcessor
from specfast.engine.request import EngineRequest
from tests import tiny
from tests.drafters import eager_dflash
from tests.tiny import outcome

pytestmark = pytest.mark.usefixtures("overlapping")


def case(index):
    """Two of these do not fit in the pool together."""
    return {
        "prompt": [3 + index, 9, 4] * 60,
        "max_new_tokens": 50,
        "seed": index,
        "temperature": 0.7 * (index % 3),
        "frequency_penalty": 0.5 * (index % 2),
        "logit_bias": {index: 2.0},
        "ignore_eos": True,
        **[{"speculate": Tree(9)}, {"speculate": 3, "acceptance": "rejection"}, {}, {"speculate": 0}][
            index % 4
        ],
    }


def test_streams_that_take_turns_on_a_pool_too_small_for_them(engine):
    expected = [outcome(engine.generate(**case(index))) for index in range(4)]
    streams, found = {index: engine.stream(**case(index)) for index in range(4)}, {}
    while streams:
        for index, stream in list(streams.items()):
            if result := next(stream).result:
                found[index] = outcome(result)
                del streams[index]
        engine.score([1, 2, 3] * 100)
    assert [found[index] for index in range(4)] == expected


def test_threads(engine):
    def run(index):
        return outcome(
            engine.generate(**case(index)) if index % 3 else list(engine.stream(**case(index)))[-1].result
        )

    with ThreadPoolExecutor(6) as threads:
        assert list(threads.map(run, range(18))) == list(map(run, range(18)))


@pytest.mark.parametrize("closed", [False, True])
def test_an_abandoned_stream(engine, closed):
    stream = engine.stream(**case(0))
    next(stream), next(stream)
    assert tiny.pages_in_use(engine) > 0
    if closed:
        stream.close()
    else:
        del stream
    assert tiny.pages_in_use(engine) == 0


def test_a_stream_holds_nothing_once_it_has_given_its_last_chunk(engine):
    stream = engine.stream("a", max_new_tokens=1)
    assert next(stream).result
    assert tiny.pages_in_use(engine) == 0


def test_a_stream_collected_in_the_middle_of_another_request(engine, monkeypatch):
    expected, streams, advance = (
        engine.generate("a").token_ids,
        [engine.stream("b", ignore_eos=True)],
        EngineRequest.take,
    )
    next(streams[0])
    monkeypatch.setattr(EngineRequest, "take", lambda *arguments: streams.clear() or advance(*arguments))
    assert engine.generate("a").token_ids == expected
    assert tiny.pages_in_use(engine) == 0


@pytest.mark.parametrize("error", [RuntimeError, KeyboardInterrupt])
@pytest.mark.parametrize("streamed", [False, True])
def test_an_exception_in_a_round(engine, monkeypatch, error, streamed):
    expected, process = outcome(engine.generate(**case(1))), OutputProcessor.process

    def failing(output, request, *arguments, **more):
        if len(request.tokens) > 200:
            raise error
        return process(output, request, *arguments, **more)

    with monkeypatch.context() as patch, pytest.raises(error):
        patch.setattr(OutputProcessor, "process", failing)
        list(engine.stream(**case(1))) if streamed else engine.generate(**case(1))
    assert tiny.pages_in_use(engine) == 0
    assert outcome(engine.generate(**case(1))) == expected


@pytest.mark.parametrize("backend", ["cpu", "reference"])
@pytest.mark.parametrize("kind", ["model", "dflash"])
def test_close_frees_the_models_even_under_an_open_stream(tmp_path, target, draft, kind, backend):
    draft = eager_dflash.save(tmp_path / kind, target) if kind == "dflash" else draft
    gc.disable()
    try:
        with tiny.core(target, draft=draft, device="cpu", backend=backend) as engine:
            stream = engine.stream("a", ignore_eos=True)
            next(stream), next(stream)
            decoders = [weakref.ref(model.decoder) for model in (engine.target, engine.speculator)]
        assert [decoder() for decoder in decoders] == [None, None]
    finally:
        gc.enable()
    for call in (lambda: next(stream), lambda: engine.generate("a"), lambda: engine.score("ab")):
        with pytest.raises(SpecfastError, match="closed"):
            call()
    engine.close()


FORK_AND_DAEMON = """
import os, signal, sys, threading, time, specfast, torch
from specfast.backends.cpu.backend import CpuBackend
from specfast.backends.formats import FLOAT32
engine = specfast.Engine(sys.argv[1], device="cpu", threads=2)
expected = engine.generate([1, 2]).token_ids
for used in (False, True):
    time.sleep(0.05)  # the workers fall asleep
    if not os.fork():
        signal.alarm(30)
        same = not used or engine.generate([1, 2]).token_ids == expected
        engine.close()
        os._exit(0 if same else 1)
    assert os.wait()[1] == 0
backend, x = CpuBackend(False, threads=2), torch.ones(96, 512)
weight = backend.pack([torch.ones(512, 512)], FLOAT32)
replay = backend.capture(lambda: backend.linear(x, weight, torch.empty_like(x), torch.tensor([96])))
threading.Thread(target=lambda: [replay() for _ in range(10**8)], daemon=True).start()
time.sleep(0.2)
"""


def test_a_forked_child_and_an_exit_in_the_middle_of_a_pass(tmp_path):
    model = tiny.save_model(tmp_path, tokenizer=None)
    done = subprocess.run([sys.executable, "-c", FORK_AND_DAEMON, model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


BUSY_FORK = """
import os, signal, sys, threading, specfast, torch
from specfast.engine.stepper import Stepper
engine = specfast.Engine(sys.argv[1], device="cpu", threads=2)
torch.set_num_threads(2)
torch.ones(1 << 22).sum()  # OpenMP starts its threads.
inside, go_on, step = threading.Event(), threading.Event(), Stepper.step
Stepper.step = lambda self: (inside.set(), go_on.wait(), step(self))
thread = threading.Thread(target=engine.generate, args=["a"])
thread.start()
inside.wait()
if os.fork() == 0:
    signal.alarm(60)
    Stepper.step = step
    try:
        engine.generate("a")
    except specfast.SpecfastError as error:
        print(error)
    torch.ones(1 << 22).sum()
    print(specfast.Engine(sys.argv[1], threads=2).generate([5], max_new_tokens=1).finish_reason, flush=True)
    os._exit(0)
go_on.set()
thread.join()
sys.exit(os.wait()[1])
"""


def test_a_child_forked_during_a_round_is_told_and_can_make_its_own_engine(target):
    done = subprocess.run([sys.executable, "-c", BUSY_FORK, target], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "make the engine after the fork" in done.stdout and done.stdout.endswith("length\n")
