"""Hub models, against a stand-in for the hub on loopback."""

import hashlib
import json
import os
import socket
import subprocess
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from specfast import AcceptanceHead, Engine, ModelError
from tests import tiny
from tests.checkpoint import exports, ggufs
from tests.checkpoint.test_converted import FOLDER as CONVERTED
from tests.drafters import eager_dflash
from tests.drafters.test_acceptance_head import save_head

COMMIT = "c0ffee00" * 5
BIG, SMALL = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENT = """
import sys, warnings, specfast
from specfast.drafters import catalog
listed = [catalog.Candidate(name, "it is listed") for name in sys.argv[1].split()]
catalog.candidates = lambda *_: listed
warnings.showwarning = lambda message, *_: print("warning:", message)
for name in sys.argv[2:]:
    try:
        print(name, specfast.Engine(name, device="cpu").generate("a", max_new_tokens=5).token_ids)
    except specfast.ModelError as error:
        print(name, error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        parts = self.path.partition("?")[0].removeprefix("/api/models").strip("/").split("/")
        name, folder = "/".join(parts[:2]), self.server.models.get("/".join(parts[:2]))
        if folder is None:
            return self.reply(404, b"{}", {"X-Error-Code": "RepoNotFound"})
        if name.endswith("-GGUF") and parts[2:3] != ["resolve"]:
            files = [{"rfilename": each} for each in os.listdir(folder)]
            info = {"id": name, "siblings": files, "gguf": {"architecture": "clip"}}  # This may be wrong.
            return self.reply(200, json.dumps(info).encode())
        if parts[2:3] != ["resolve"]:  # like a mirror that has only the files
            return self.reply(404, b"{}")
        if name == "owner/gated":
            return self.reply(403, b"{}", {"X-Error-Code": "GatedRepo"})
        if not (folder / parts[-1]).exists():
            reason = {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT}
            return self.reply(404, b"{}", {} if name == SMALL else reason)  # a mirror may give none
        body = (folder / parts[-1]).read_bytes()
        self.server.fetched.add((name, parts[-1]))
        self.reply(200, body, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(body).hexdigest()})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.server.requests += 1
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            with suppress(ConnectionError):  # A client that wants only a header hangs up.
                self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    server = ThreadingHTTPServer(("127.0.0.1", 0), Hub)
    server.models, server.fetched, server.requests = {}, set(), 0
    threading.Thread(target=server.serve_forever, daemon=True).start()

    def run(*names, drafters="", **more):
        env = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        env |= {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path / "home"),
            **more,
        }
        done = subprocess.run(
            [sys.executable, "-c", CLIENT, drafters, *names], env=env, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines(), done.stderr

    server.run = run
    yield server
    server.shutdown()
    server.server_close()


def test_only_what_is_needed_is_downloaded_and_only_once(hub, tmp_path, target, draft, engine):
    sharded = tiny.save_model(tmp_path / "sharded", shard="100KB")
    needed = set(os.listdir(sharded))
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "model.onnx", "tokenizer.model"):
        (sharded / extra).write_text("not needed")
    hub.models = {BIG: sharded, SMALL: draft}
    expected = [f"{BIG} {engine.generate('a', max_new_tokens=5).token_ids}"]

    out, err = hub.run(BIG, drafters=SMALL)
    assert out == expected
    assert f"specfast: drafting with {SMALL}, as it is listed" in err
    assert {file for name, file in hub.fetched if name == BIG} == needed

    before = hub.requests
    assert hub.run(BIG, drafters=SMALL)[0] == expected
    assert hub.requests == before

    with socket.create_server(("127.0.0.1", 0)) as silent:  # It takes connections, and never answers.
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        (warning, *out), err = hub.run(BIG, drafters=f"owner/best owner/next {SMALL}", HF_ENDPOINT=endpoint)
        silent.setblocking(False)
        asked = []
        with suppress(BlockingIOError):
            while connection := silent.accept()[0]:
                with connection:
                    asked.append(connection.recv(999))
    assert asked and sum(b"owner/" in each for each in asked) < 2  # It has not tried again.
    assert out == expected and "owner/best is not in the cache" in warning and f"with {SMALL}" in err


@pytest.mark.slow
def test_a_cached_snapshot_that_lacks_a_file_is_completed(hub, tmp_path, target):
    hub.models, lost = {"owner/model": target}, {"chat_template.jinja", "generation_config.json"}
    expected, _ = hub.run("owner/model")
    for name in lost:
        next(tmp_path.glob(f"home/hub/*/snapshots/*/{name}")).unlink()
    out, err = hub.run("owner/model", HF_HUB_OFFLINE="1")
    assert out == expected and all(f"going on without {name}" in err for name in lost)
    hub.fetched.clear()
    out, err = hub.run("owner/model")
    assert out == expected and "going on" not in err and {name for _, name in hub.fetched} == lost


@pytest.mark.slow
def test_a_repo_of_pickles_and_an_adapter(hub, tmp_path, target, engine):
    adapter, _ = exports.lora(target, tmp_path / "lora", base_model_name_or_path="owner/old")
    (adapter / "config.json").write_text((target / "config.json").read_text())
    hub.models = {"owner/old": tiny.pickled(target, tmp_path / "old", shards=2), "owner/lora": adapter}
    adapted = Engine(target, adapter=adapter, device="cpu")
    expected = [
        f"owner/{name} {each.generate('a', max_new_tokens=5).token_ids}"
        for name, each in (("old", engine), ("lora", adapted))
    ]
    assert hub.run("owner/old", "owner/lora")[0] == expected
    before = hub.requests
    assert hub.run("owner/lora")[0] == expected[1:] and hub.requests == before


@pytest.mark.slow
def test_gguf_files_by_their_kind(hub, tmp_path):
    model, repo = tiny.save_model(tmp_path / "model", **ggufs.SHAPE), tmp_path / "repo"
    for name, shards in (("m-Q8_0", 2), ("m-F16", 1), ("mmproj-F16", 1)):
        path, _ = ggufs.convert(model, repo / f"{name}.gguf", "Q8_0", shards=shards)
    hub.models = dict.fromkeys(("owner/m-GGUF", "owner/mirrored"), repo)
    tokens = Engine(path, device="cpu").generate("a", max_new_tokens=5).token_ids
    (found, unnamed, unknown), _ = hub.run("owner/m-GGUF:q8_0", "owner/m-GGUF", "owner/m-GGUF:Q2_K")
    assert found.endswith(f" {tokens}") and {name for _, name in hub.fetched} == {
        f"m-Q8_0-0000{n}-of-00002.gguf" for n in (1, 2)
    }
    assert (
        "several GGUF files" in unnamed
        and "no GGUF file of the kind Q2_K" in unknown
        and "m-F16.gguf" in unknown
    )
    before = hub.requests
    assert hub.run("owner/m-GGUF:q8_0")[0] == [found] and hub.requests == before
    (by_kind, by_name), _ = hub.run("owner/mirrored:F16", "owner/mirrored:m-F16.gguf")
    assert "name one in full" in by_kind and by_name.endswith(f" {tokens}")


@pytest.mark.slow
def test_a_repository_alone_gives_its_usual_file_and_refusals_come_early(hub, tmp_path, target):
    """The hub takes one repository for a vision encoder. Two others show their faults only in side files."""
    (repo := tmp_path / "repo").mkdir()
    for name in ("m-Q4_K_M", "m-Q8_0", "mtp-m-Q8_0", "mtp-m-BF16"):
        (repo / f"{name}.gguf").symlink_to(CONVERTED / f"{'mtp-' * ('mtp' in name)}qwen3-next.gguf")
    modelopt, tekken = (tiny.variant(target, tmp_path / name) for name in ("modelopt", "tekken"))
    (modelopt / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    (tekken / "tokenizer.json").rename(tekken / "tekken.json")
    hub.models = {"owner/clip-GGUF": repo, "owner/modelopt": modelopt, "owner/tekken": tekken}
    (loaded, *refusals), err = hub.run(*hub.models)
    assert loaded.startswith("owner/clip-GGUF [") and "MTP layer" in err
    assert "W4A8_AWQ is not supported" in refusals[0] and "only as Mistral's tekken.json" in refusals[1]
    weights = {name for _, name in hub.fetched if not name.endswith(".json")}
    assert weights == {"m-Q4_K_M.gguf", "mtp-m-Q8_0.gguf"}


@pytest.mark.slow
def test_a_gguf_file_is_refused_by_its_header(hub, tmp_path):
    """The hub describes none of these files correctly, and one fault is in a second shard."""
    (repo := tmp_path / "repo").mkdir()
    data = (CONVERTED / "llama.gguf").read_bytes()
    (repo / "m-F16.gguf").write_bytes(data.replace(b"llama", b"mamba"))
    (repo / "m-Q2_0-00001-of-00002.gguf").write_bytes(data)
    type_at = data.index(b"token_embd.weight") + len("token_embd.weight") + 4 + 2 * 8  # It has 2 dimensions.
    (repo / "m-Q2_0-00002-of-00002.gguf").write_bytes(data[:type_at] + bytes([199]) + data[type_at + 1 :])
    hub.models = {"owner/m-GGUF": repo}
    (architecture, kind), _ = hub.run("owner/m-GGUF:F16", "owner/m-GGUF:Q2_0")
    assert "the GGUF architecture 'mamba' is not supported" in architecture
    assert "00002-of-00002.gguf: token_embd.weight has the type number 199, which is not supported" in kind
    assert not list(tmp_path.glob("home/hub/*/blobs/*"))


def test_a_cached_block_drafter_or_head_needs_no_network(tmp_path, target, monkeypatch):
    """`hf download` leaves them without a tokenizer, and with no record of the files that they lack."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *_, **__: pytest.fail("it asked the hub"))
    for name in ("block", "head"):
        for part in ("refs", "snapshots"):
            (tmp_path / f"models--owner--{name}" / part).mkdir(parents=True)
        (tmp_path / f"models--owner--{name}/refs/main").write_text("abc")
    eager_dflash.save(tmp_path / "models--owner--block/snapshots/abc", target)
    save_head(tmp_path / "models--owner--head/snapshots/abc", pickled=True)
    assert Engine(target, draft="owner/block").generate("a", speculate="block").stats.drafted
    assert AcceptanceHead("owner/head")._head.blocks == 3


def test_what_the_hub_cannot_give(hub, tmp_path, target):
    other = tiny.variant(target, tmp_path / "other", model_type="gemma")
    hub.models = {BIG: target, "owner/gated": target, "owner/other": other, "owner/adapter": tmp_path}
    (warning, fallback, unknown, gated, unsupported, adapter), _ = hub.run(
        BIG, "owner/unknown", "owner/gated", "owner/other", "owner/adapter", drafters=SMALL
    )
    assert warning.startswith("warning: drafting by lookup") and SMALL in warning
    assert fallback.startswith(f"{BIG} [")
    assert "no such model" in unknown and "no config.json" in adapter
    assert "it is gated" in gated and "hf auth login" in gated
    assert "gemma" in unsupported and ("owner/other", "model.safetensors") not in hub.fetched
    assert "not in the cache" in hub.run("owner/unknown", HF_HUB_OFFLINE="1")[0][0]


@pytest.mark.parametrize("name", ["", "./no/such/folder", "/no/such", "a b", __file__])
def test_names_that_are_neither_folders_nor_ids(name):
    with pytest.raises(ModelError, match="neither a folder, a GGUF file nor a hub id"):
        Engine(name)


def test_an_mtp_layer_in_a_file_of_its_own_is_downloaded(hub, tmp_path):
    model, _ = tiny.save_with_mtp(tmp_path, **tiny.RECURRENT["qwen3.5"])
    hub.models = {"owner/export": tiny.with_separate_mtp(model, tmp_path / "export")}
    _, err = hub.run("owner/export")
    assert ("owner/export", "model_mtp.safetensors") in hub.fetched and "MTP" in err
