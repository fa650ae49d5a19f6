"""agenerate and astream, lists of requests, and lists to score."""

import asyncio
from contextlib import aclosing

import pytest

from specfast import PromptError, Request, SettingError
from tests import tiny
from tests.tiny import outcome

PROMPTS = [
    "a",
    Request("b", temperature=1, seed=4),
    [5, 6],
    Request([{"role": "user", "content": "c"}], max_new_tokens=3),
]


@pytest.fixture(scope="module")
def endless(tmp_path_factory, target):
    model = tiny.variant(target, tmp_path_factory.mktemp("long") / "model", max_position_embeddings=100_000)
    with tiny.core(model, draft=None, device="cpu", threads=1) as engine:
        yield engine


def test_a_requests_settings_override_the_calls(engine, capsys):
    found = engine.generate(PROMPTS, max_new_tokens=9, ignore_eos=True, progress=True)
    assert [len(each.token_ids) for each in found] == [9, 9, 9, 3] and "100%" in capsys.readouterr().err
    assert outcome(found[1]) == outcome(
        engine.generate("b", temperature=1, seed=4, max_new_tokens=9, ignore_eos=True)
    )
    assert outcome(engine.generate(PROMPTS[1], max_new_tokens=9, ignore_eos=True)) == outcome(found[1])
    with pytest.raises(SettingError, match=r"index 1: .*temperature"):
        engine.generate(["a", Request("b", temperature=-1)])


def test_score_takes_a_list(engine):
    prompts = ["some text", [{"role": "user", "content": "c"}], [5, 6, 7]]
    assert engine.score(prompts) == [engine.score(each) for each in prompts]
    with pytest.raises(PromptError, match="index 1"):
        engine.score(["a", ""])


def test_coroutines_get_what_generate_gets(engine):
    async def streamed():
        return "".join([chunk.text async for chunk in engine.astream(PROMPTS[1], max_new_tokens=20)])

    async def everything():
        return await asyncio.gather(
            engine.agenerate(PROMPTS * 6, max_new_tokens=20),
            engine.agenerate("a", max_new_tokens=20),
            streamed(),
        )

    expected = engine.generate(PROMPTS, max_new_tokens=20)
    for _ in range(2):  # Each time, the event loop is a new one.
        many, one, text = asyncio.run(everything())
        assert [*map(outcome, [*many, one])] == [
            *map(outcome, [*expected * 6, expected[0]])
        ] and text == expected[1].text
    with pytest.raises(SettingError, match=r"index 1: .*grammar"):
        asyncio.run(engine.agenerate(["a", Request("b", regex="(")]))
    assert outcome(engine.generate("a", max_new_tokens=20)) == outcome(expected[0])


@pytest.mark.parametrize("way", ["agenerate", "astream", "closing"])
def test_cancelling_frees_the_request_and_the_event_loop_stays_free(endless, way):
    settings, scheduler = {"max_new_tokens": 10**6, "ignore_eos": True}, endless.loop.stepper.scheduler

    async def until(condition):
        while not condition():
            await asyncio.sleep(0.005)

    async def read():
        async with aclosing(endless.astream("a", **settings)) as chunks:
            async for _ in chunks:
                if way == "closing":
                    return

    async def run():
        task = asyncio.create_task(
            endless.agenerate(["a"] * 30, **settings) if way == "agenerate" else read()
        )
        await until(lambda: scheduler.running or task.done())
        if way != "closing":
            task.cancel()
        await asyncio.wait([task])
        await until(
            lambda: not scheduler.running and not scheduler.waiting and not tiny.pages_in_use(endless)
        )
        return task.cancelled()

    assert asyncio.run(asyncio.wait_for(run(), 60)) == (way != "closing")
