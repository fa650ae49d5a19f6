"""The benchmarks run. Their figures are not tested."""

import importlib
import itertools
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from specfast import SettingError
from tests import tiny
from tests.kernels.interpreter import interpreting

FOLDER = Path(__file__).parents[2] / "benchmarks"


def run(script, *arguments, expected, status=0):
    done = subprocess.run([sys.executable, FOLDER / script, *arguments], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    tiny.assert_no_retry(done.stderr)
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
        (
            "kernels.py",
            ["--rows=4", "--repeats=1"],
            ["4 rows", "attend", "PyTorch", "whole pass", "bandwidth"],
        ),
        ("constrained.py", ["--max-samples=2", "--max-new-tokens=40"], ["same tokens", "masks take"]),
        ("quality.py", [__file__, "--window=50"], ["int4", "KL divergence 0.000000", "over float32 1.0000"]),
    ],
)
@pytest.mark.slow
def test_on_a_tiny_model(tmp_path, target, script, arguments, expected):
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    run(script, "--model", model, *arguments, expected=expected)


@pytest.mark.slow
def test_a_recording_is_replayed(tmp_path, target, draft):
    path, flags = tmp_path / "tiny.json.gz", ("--max-samples=3", "--max-new-tokens=20", "--repeats=1")
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    run("record.py", path, f"--model={model}", f"--draft={draft}", *flags, expected=[])
    flags = "--seeds=1", "--chain=2", "--ablate=stats._PROBE_SHARE"
    run("planner.py", f"--recording={path}", *flags, expected=["8 at once", "chains of 2", "_PROBE_SHARE"])
    run("planner.py", f"--recording={__file__}", expected=["is not a recording"], status=1)


def test_the_committed_recording_opens_and_every_ablation_names_a_constant(benchmarks):
    planner = benchmarks("planner")
    passes, answers = benchmarks("record").load(planner.RECORDING)
    assert (set(passes), len(answers)) == ({"as stored", "int8", "int4"}, 28)
    for module, constant in (name.split(".") for name in planner.ABLATIONS):
        assert hasattr(importlib.import_module(f"specfast.planning.{module}"), constant)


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


FAKE_LLAMA = """#!{python}
import sys
flags = " ".join(sys.argv)
open(sys.argv[0] + ".log", "a").write(flags + "\\n")
seconds = 1 if "draft-simple --spec-draft-n-max 5" in flags else 2
print("system_info: n_threads = 2 | CPU : {features} |")
print("prompt eval time =  4000.00 ms /   100 tokens\\n   eval time =  2500.00 ms /   10 runs")
if "llama-cli" in flags:
    ms = 1000 if "--spec-autotune" in flags else 2000
    print(f"main: prompt eval time = 4000 ms / 100 tokens\\nmain:   eval time = {{ms}} ms / 11 tokens")
print(f"encoded  100 tokens in    4.000 seconds\\ndecoded   10 tokens in    {{seconds}}.000 seconds")
"""


def fake_llama(folder, features):
    """Flags for programs that print what llama.cpp's do."""
    (folder / "bin").mkdir()
    for name in ("llama-completion", "llama-speculative-simple", "llama-cli"):
        listed = " | ".join(f"{feature} = 1" for feature in features.split())
        (folder / "bin" / name).write_text(FAKE_LLAMA.format(python=f"{sys.executable} -S", features=listed))
        (folder / "bin" / name).chmod(0o755)
    return (
        f"--llama-cpp={folder}",
        f"--ik-llama-cpp={folder}",
        f"--gguf={__file__}",
        f"--draft-gguf={__file__}",
    )


@pytest.mark.slow
def test_against_peers(tmp_path, target, draft):
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    out = run(
        "throughput.py",
        *(f"--model={model}", f"--draft={draft}", "--max-samples=2", "--max-new-tokens=6", "--threads=1"),
        *fake_llama(tmp_path, "AVX2 FMA F16C AVX512 AVX_VNNI AVX512_VNNI NEON DOTPROD"),
        *(
            "--against=transformers,llama.cpp,ik_llama.cpp",
            f"--json={tmp_path}/out.json",
            f"--plot={tmp_path}/out.svg",
        ),
        expected=["auto over drafting 5 (its best)", "auto over assisted", "a prompt of 512 tokens"],
    )
    saved = json.loads((tmp_path / "out.json").read_text())
    assert saved["turns"][1]["peers"]["llama.cpp"] == {"plain": 4, "drafting 5": 10}
    assert saved["turns"][1]["peers"]["ik_llama.cpp"] == {"plain": 5, "drafting, autotuned": 10}
    assert "--run-time-repack" in (tmp_path / "bin/llama-cli.log").read_text()
    assert saved["prompt_speeds"]["llama.cpp"] == [25, 25]
    tokens = 1 + sum(saved["turns"][0]["stats"]["0"]["round_lengths"])
    assert (
        f"--predict {tokens} --no-conversation --threads 1"
        in (tmp_path / "bin/llama-completion.log").read_text()
    )
    assert run("report.py", tmp_path / "out.json", expected=[]) == out


@pytest.mark.slow
def test_whole_commands_give_the_peer_each_way_to_load(tmp_path, target):
    _, *flags = fake_llama(tmp_path, "AVX2 FMA F16C AVX512 AVX_VNNI AVX512_VNNI NEON DOTPROD")
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    flags += f"--model={model}", "--tokens=5", "--repeats=1", "--peer-setting=drafting 3"
    run("command.py", *flags, expected=["an answer of 1", "an answer of 5"])
    runs = [
        line for line in (tmp_path / "bin/llama-cli.log").read_text().splitlines() if "--predict 5" in line
    ]
    assert len({("--run-time-repack" in line, "n_max=3" in line) for line in runs}) == 4
    assert len(runs) == 5


def test_a_comparison_is_a_ratio_of_medians_with_the_quartiles_of_the_ratios(benchmarks):
    row = benchmarks("peers.comparison_report")._row("", [2, 30, 8, 4, 5], [1, 10, 2, 4, 1])
    assert row[1:] == ["5.0", "2.0", "2.50x", "2.00 to 4.00"]


def test_a_peers_best_setting_survives_one_bad_prompt(benchmarks):
    peers = benchmarks("peers.base")
    speeds = {"long": [10, 5, 5], "middling": [9, 6, 6], "short": [8, 8, 8], "useless": [3, 3, 3]}
    peer = SimpleNamespace(
        fixed=["plain"],
        candidates=list(speeds),
        run=lambda setting, prompt, _: peers.Speeds(1, speeds[setting][prompt[0]]),
    )
    assert peers.tune(peer, [[0], [1], [2]], 8) == ["plain", "short"]


@pytest.mark.skipif(len(tiny.INSTRUCTION_SETS) == 1, reason="this processor has no vector set")
def test_a_peer_without_the_processors_vectors_is_refused(benchmarks, tmp_path):
    fake_llama(tmp_path, "SSE3")
    with pytest.raises(SettingError, match="GGML_NATIVE=ON"):
        benchmarks("peers.llama_cpp").Build(tmp_path, 1).check(Path(__file__))
    with pytest.raises(SettingError, match=r"there is no .*llama-completion"):
        benchmarks("peers.llama_cpp").Build(tmp_path / "elsewhere", 1).check(Path(__file__))


def test_an_interrupted_run_keeps_and_reports_its_turns(benchmarks, tmp_path, target, monkeypatch):
    throughput, path = benchmarks("throughput"), tmp_path / "results.json"
    run_turns = throughput.run_turns

    def interrupted(*arguments):
        yield from itertools.islice(run_turns(*arguments), 2)
        raise KeyboardInterrupt

    monkeypatch.setattr(throughput, "run_turns", interrupted)
    model = tiny.variant(target, tmp_path / "model", max_position_embeddings=1000)
    with pytest.warns(UserWarning, match="the 2 turns that it finished"):
        done = CliRunner().invoke(
            throughput.app, [f"--model={model}", "--max-new-tokens=9", f"--json={path}"]
        )
    assert done.exit_code == 130 and "speed-up" in done.output
    assert len(json.loads(path.read_text())["turns"]) == 2


def test_a_bad_line_is_named_before_any_model_loads(tmp_path):
    (tmp_path / "a.jsonl").write_text('"fine"\n{')
    run(
        "throughput.py", f"--model={tmp_path}", f"--dataset={tmp_path}/a.jsonl", expected=["line 2"], status=1
    )


def test_results_of_format_version_1_still_open_and_their_means_are_right(benchmarks):
    results = benchmarks("results").Results.load(Path(__file__).parents[1] / "stored" / "results-1.json")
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
        pytest.param(["--device=cuda"], ["triton", "no CUDA graphs"], marks=pytest.mark.gpu),
    ],
    ids=["cpu", "gpu"],
)
def test_random_weights(flags, expected):
    brief = ["--random-weights=tiny", "--max-samples=1", "--max-new-tokens=3"]
    out = run("throughput.py", *brief, *flags, expected=["GB/s", "transformers", "64 rows", *expected])
    assert "speed-up" not in out


@pytest.mark.slow
def test_random_weights_in_the_interpreter(benchmarks, monkeypatch):
    """It takes a shorter prompt and fewer passes than the script, which would need minutes there."""
    script, report = benchmarks("throughput"), benchmarks("random_report")
    for name, value in {"_PROMPT_LENGTH": 3, "_ROWS": (1, 4), "_CONTEXTS": (8,)}.items():
        monkeypatch.setattr(report, name, value)
    flags = "--random-weights=tiny --max-samples=1 --max-new-tokens=3 --device=cpu --backend=triton"
    with interpreting():
        done = CliRunner().invoke(script.app, [*flags.split(), "--max-context=32"], catch_exceptions=False)
    assert [text for text in ("triton", "GB/s", "transformers", "4 rows") if text not in done.output] == []


def test_the_hosts_share():
    run("host.py", "--tokens=4", "--repeats=1", expected=["Python per", "default", "a useless drafter"])


@pytest.mark.slow
def test_recurrent_layers_and_experts_are_timed():
    run("layers.py", "tiny-hybrid", "--repeats=1", expected=["of the bandwidth", "in the recurrence"])
