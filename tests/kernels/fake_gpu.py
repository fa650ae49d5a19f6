"""Runs whole engines against a stand-in for Triton's driver, and reports each kernel that they compile.

    python -m tests.kernels.fake_gpu CASES

takes a JSON list of the arguments of `run`, and prints a line of JSON for each. The launchers, Triton's
specialisation and its table of kernels are real, and so are the tensors, which lie on the host. No kernel
runs, so the target always gives the same token.
"""

import json
import sys
import threading
from collections import Counter, defaultdict
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from specfast import AcceptanceHead, Engine, Request, Tree
from specfast.backends.trees import TREE
from specfast.backends.triton.backend import TritonBackend

TOKEN = 18  # This is "0" in the tests' tokenizer of bytes.
SAMPLED = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "min_p": 0.1, "repetition_penalty": 1.2, "seed": 0}


class Driver:
    """Is an H100's, and counts the launchers that it is asked to build."""

    def __init__(self):
        self.utils = SimpleNamespace(get_device_properties=lambda index: {"max_shared_mem": 227 << 10})
        self.launchers = Counter()
        self.case = 0  # Triton has a table of kernels for each device, so each case starts with none.

    def get_current_device(self):
        return self.case

    def get_current_stream(self, device):
        return 0

    def get_current_target(self):
        return GPUTarget("cuda", 90, 32)

    def launcher_cls(self, source, metadata):
        self.launchers[tuple(source.signature.values())] += 1


class Graphs:
    """Counts the captures of all engines. A replay launches its kernels anew."""

    recorded = 0

    def record(self, ops):
        Graphs.recorded += 1
        return ops

    def free(self):
        pass


class Backend(TritonBackend):
    """Makes up the two results that the host reads: the target's tokens, and trees that have only a root."""

    def __init__(self, *_):
        super().__init__(torch.device("cpu"), torch.bfloat16, Graphs())
        launch_accept = self.accept
        launch_grow = self.grow

        def accept(logits, batch, sampler):
            launch_accept(logits, batch, sampler)
            batch.chosen.fill_(TOKEN)

        def grow(trees, *others):
            launch_grow(trees, *others)
            state = trees.state.numpy().view(TREE)
            state["size"] = state["probabilities"] = 1

        self.accept = accept
        self.grow = grow


class Repeating:
    """Is a user's own drafter."""

    def propose(self, tokens):
        return tokens[-1:]


def workload(engine, head):
    """Has prompts and batches that reach every bucket, and every kind of request."""
    short = {"max_new_tokens": 4, "ignore_eos": True}
    for length in (1, 3, 7, 13, 29, 61, 125):
        engine.generate([TOKEN] * length, **short)
    for count in (2, 3, 5, 9):
        engine.generate([[TOKEN] * 120] * count, **short)
    modes = [{"speculate": rule} for rule in (0, 1, 7, "heuristic", Tree(5), Tree(63), "auto")]
    modes += [{"acceptance": "rejection"}, {"logprobs": 3}, {"logit_bias": {5: 1}}, {"min_new_tokens": 2}]
    modes += [{"regex": "0+"}] * (engine._factory.tokenizer is not None)
    modes += [{"speculate": AcceptanceHead(head)}] if head else []
    for mode in modes:
        engine.generate([TOKEN] * 9, **short, **SAMPLED, **mode)
    engine.generate([Request([TOKEN] * 9, **mode) for mode in modes], **short)
    engine.score([[5] * 2, [6] * 90])


def run(model, head=None, own_drafter=False, **arguments):
    """Returns the kernels that were compiled in each phase, and some facts about the start."""
    found = {"side by side": [], "in turn": [], "in requests": []}
    launched = set()
    count_alignments = defaultdict(set)
    phase = "in turn"
    driver = triton.runtime.driver.active
    driver.case += 1
    driver.launchers.clear()

    def compile(source, **_):
        name = f"{source.name} {source.hash()[:8]}"
        if "count" in source.signature:
            place = (source.fn.arg_names.index("count"),)
            count_alignments[source.name].add(bool(source.attrs.get(place)))
        in_pool = threading.current_thread().name.startswith("specfast compiler")
        found["side by side" if in_pool else phase].append(name)
        return SimpleNamespace(
            src=source,
            metadata=None,
            function=None,
            packed_metadata=None,
            launch_metadata=lambda *_: None,
            run=lambda *_: launched.add(name),
        )

    sizes = {"max_batch": 16, "cache_tokens": 4000, "prefix_cache": False}
    arguments |= {"draft": Repeating()} if own_drafter else {}
    with (
        patch("triton.compiler.compile", compile),
        Engine(model, device="cpu", **sizes, **arguments) as engine,
    ):
        phase = "in requests"
        in_vain = sorted(set(found["side by side"]) - launched)
        at_start = Graphs.recorded
        workload(engine, head)
    return {
        **found,
        "side by side": len(found["side by side"]),
        "in vain": in_vain,
        "doubled": [name for name, alignments in count_alignments.items() if len(alignments) > 1],
        "captures in requests": Graphs.recorded - at_start,
        "launchers": list(driver.launchers.values()),
        "imported dynamo": "torch._dynamo" in sys.modules,
    }


if __name__ == "__main__":
    triton.runtime.driver.set_active(Driver())
    with patch("specfast.backends.select.make_backend", Backend):
        for case in json.loads(sys.argv[1]):
            print(json.dumps(run(**case)) + "\n", end="", flush=True)  # Ranks do not mix a write.
