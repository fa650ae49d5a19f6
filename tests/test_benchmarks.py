"""The benchmarks run. Their figures are not tested."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests import tiny

FOLDER = Path(__file__).parents[1] / "benchmarks"


def run(script, *arguments, expected, status=0):
    done = subprocess.run([sys.executable, FOLDER / script, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    assert [text for text in expected if text not in done.stdout + done.stderr] == []
    return done.stdout


@pytest.mark.parametrize(
    ("script", "arguments", "expected"),
    [
        (
            "throughput.py",
            ["--max-samples=2", "--seed=3", "--temperature=0.5", "--quantize=int8"],
            ["speed-up", "time to first token", "bandwidth", "tokens gained per round", "on 2 of 2 prompts"],
        ),
        (
            "serving.py",
            ["--concurrency=2", "--repeats=1", "--server-prompts=1", "--max-new-tokens=300"],
            ["over plain", "through the server"],
        ),
        ("kernels.py", ["--rows=4", "--repeats=1"], ["4 rows", "attend", "PyTorch", "whole pass"]),
        ("quality.py", [__file__, "--window=50"], ["int4", "over float32 1.0000"]),
    ],
)
def test_on_a_tiny_model(tmp_path, target, script, arguments, expected):
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    run(script, "--model", model, *arguments, expected=expected)


def test_the_docs_have_the_table_of_memory():
    assert run("memory.py", expected=["405b"]) in (FOLDER.parent / "docs/parallel.md").read_text()


@pytest.mark.slow
def test_a_users_file_under_several_settings(tmp_path, target, draft):
    entries = [{"category": "[talk]", "turns": ["one", "two"]}, {"prompt": "x" * 999}, {"prompt": "three"}]
    (tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, entries)), "utf-16")
    out = run(
        "throughput.py",
        *(
            f"--model={target}",
            f"--draft={draft}",
            "--max-new-tokens=20",
            "--speculate=3",
            "--speculate=tree:5",
        ),
        *(f"--dataset={tmp_path}/prompts.jsonl", f"--json={tmp_path}/out.json", f"--plot={tmp_path}/out.png"),
        expected=["[talk]", "tree:5", "thrown away", "on 3 of 3 prompts", "line 2 from turn 1 on"],
    )
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    saved = json.loads((tmp_path / "out.json").read_text())
    first, second = (turn["stats"]["3"] for turn in saved["turns"] if turn["category"] == "[talk]")
    assert second["prompt_tokens"] > 2 * first["prompt_tokens"] and first["accepted"]
    assert saved["hardware"] and saved["versions"]["torch"]
    assert run("report.py", tmp_path / "out.json", expected=[]) == out


def test_a_bad_line_is_named_before_any_model_loads(tmp_path):
    (tmp_path / "a.jsonl").write_text('"fine"\n{')
    run(
        "throughput.py", f"--model={tmp_path}", f"--dataset={tmp_path}/a.jsonl", expected=["line 2"], status=1
    )


@pytest.fixture
def benchmarks(monkeypatch):
    """Imports one of them. The folder must not stay on the path, where kernels.py hides a package."""

    def module(name):
        with monkeypatch.context() as patch:
            patch.syspath_prepend(FOLDER)
            return importlib.import_module(name)

    return module


def test_results_of_format_version_1_still_open_and_their_means_are_right(benchmarks):
    results = benchmarks("results").Results.load(Path(__file__).with_name("stored") / "results-1.json")
    summary = benchmarks("report").Group(results.turns, "4").summary()
    assert list(summary.values()) == [
        "20.0",
        "2.00x",
        "2.80x",
        "2.80x",
        "1.60x",
        "2.00",
        "2.80",
        "1.14",
        "0.57",
        "200 ms",
        "35.7 ms",
    ]


@pytest.mark.parametrize(
    ("name", "folder", "config", "split", "row", "turns"),
    [
        ("gsm8k", "openai/gsm8k", "main", "test", {"question": "{Q}", "answer": "A"}, ["{Q}\nWork"]),
        ("math500", "HuggingFaceH4/MATH-500", "default", "test", {"problem": "Q"}, ["Q\nWork"]),
        ("humaneval", "openai/openai_humaneval", "default", "test", {"prompt": "def f():"}, ["\ndef f():\n"]),
        ("mbpp", "google-research-datasets/mbpp", "sanitized", "test", {"prompt": "Q"}, ["Q"]),
        (
            "mt-bench",
            "HuggingFaceH4/mt_bench_prompts",
            "default",
            "train",
            {"prompt": ["Q", "R"]},
            ["Q", "R"],
        ),
    ],
)
def test_named_sets_on_local_files(
    benchmarks, tmp_path, monkeypatch, name, folder, config, split, row, turns
):
    """`datasets` takes a folder of the repository's name in place of the hub."""
    monkeypatch.setattr(pytest.importorskip("datasets.config"), "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.chdir(tmp_path)
    Path(folder).mkdir(parents=True)
    Path(folder, "rows.jsonl").write_text(json.dumps(row))
    card = {"configs": [{"config_name": config, "data_files": [{"split": split, "path": "rows.jsonl"}]}]}
    Path(folder, "README.md").write_text(f"---\n{json.dumps(card)}\n---\n")
    (found,) = benchmarks("named_sets").pick(name, 5, 0)
    assert found.category == name and all(part in turn for part, turn in zip(turns, found.turns, strict=True))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        (["--device=cpu"], ["behind 4096"]),
        pytest.param(
            ["--device=cpu", "--backend=triton", "--max-context=192"], ["triton"], marks=pytest.mark.thorough
        ),
        pytest.param(["--device=cuda"], ["triton", "no CUDA graphs"], marks=pytest.mark.gpu),
    ],
    ids=["cpu", "interpreter", "gpu"],
)
def test_random_weights(flags, expected):
    brief = ["--random-weights=tiny", "--max-samples=1", "--max-new-tokens=3"]
    out = run("throughput.py", *brief, *flags, expected=["GB/s", "transformers", "64 rows", *expected])
    assert "speed-up" not in out
