"""The real client against a stand-in for the Hub on this machine."""

import hashlib
import http.server
import json
import threading
import types

import pytest
from huggingface_hub import HfApi, constants, hf_hub_download
from huggingface_hub.utils import _http

import embrax as ex
from embrax.models import GPT2, from_pretrained
from tests.support import KEY

NAME, COMMIT = "someone/model", "c" * 40


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server.hub, self.path.partition("?")[0]
        name = path.split("/", 7 if "/tree/" in path else 5)[-1]
        hub.asked.append(name)
        file, status = hub.folder / name, hub.failing.get(name, hub.failing.get("*"))
        if status == "no answer":
            return
        body, headers = b"", {}
        if status is None and file.exists():
            entries = [{"type": "file", "size": 1, "oid": "0"}] * file.is_dir()
            listed = [y | {"path": f"{name}/{x.name}"} for y in entries for x in file.iterdir()]
            status, body = 200, json.dumps(listed).encode() if entries else file.read_bytes()
            headers = {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha256(body).hexdigest()}
        elif status is None and not hub.is_mirror:
            headers = {"X-Repo-Commit": COMMIT, "X-Error-Code": "EntryNotFound"}
        self.send_response(status or 404)
        for header in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def do_HEAD(self):
        self.do_GET()

    def log_message(self, *args):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    folder = tmp_path / "served"
    GPT2(11, 8, 4, 1, 2).init(KEY).save_pretrained(folder)
    (folder / "generation_config.json").write_text('{"eos_token_id": [3, 4]}')
    (folder / "tokenizer.json").write_text("{}")
    server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.hub = types.SimpleNamespace(folder=folder, asked=[], failing={}, is_mirror=False)
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    url = f"http://127.0.0.1:{server.server_port}"
    template = url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr(constants, "ENDPOINT", url)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.list_repo_tree", HfApi(url, token=False).list_repo_tree)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(_http.time, "sleep", lambda seconds: None)  # The client's retries.
    yield server.hub
    server.shutdown()
    server.server_close()


def stop_tokens():
    return (from_pretrained(NAME).generation_config or {}).get("eos_token_id")


@pytest.mark.parametrize("status", [503, 429, 403, 401, "no answer"])
@pytest.mark.parametrize(
    "file", ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"]
)
def test_a_failure_is_an_error_and_is_not_remembered_as_an_absence(hub, file, status):
    hub.failing[file] = status
    with pytest.raises(ex.EmbraxError, match=rf"{file}.*(HF_TOKEN|Try again)") as caught:
        stop_tokens()
    assert status in (401, "no answer") or str(status) in str(caught.value)
    hub.failing.clear()
    assert stop_tokens() == (3, 4)


@pytest.mark.parametrize("is_mirror", [False, True])
def test_a_second_load_asks_once_and_outlasts_any_failure(hub, is_mirror, tmp_path):
    hub.is_mirror = is_mirror  # A mirror's 404 has none of the Hub's headers.
    (hub.folder / "chat_template.jinja").write_text("")
    assert stop_tokens() == (3, 4)
    hub.asked.clear()
    assert stop_tokens() == (3, 4)
    assert hub.asked == ["config.json"]
    for hub.failing["*"] in (503, 403, "no answer"):
        from_pretrained(NAME).save_pretrained(saved := tmp_path / str(hub.failing["*"]))
        assert {"tokenizer.json", "generation_config.json"} < {x.name for x in saved.iterdir()}


def test_what_the_hub_does_not_have_is_absent(hub):
    (hub.folder / "generation_config.json").unlink()
    assert stop_tokens() is None


def test_every_chat_template_is_fetched(hub, tmp_path):
    (hub.folder / "additional_chat_templates").mkdir()
    for name in ("chat_template.jinja", tools := "additional_chat_templates/tools.jinja"):
        (hub.folder / name).write_text(name)
    hub.failing["additional_chat_templates"] = 503
    with pytest.raises(ex.EmbraxError, match="503"):
        from_pretrained(NAME)
    for hub.failing in ({}, {"*": 503}):
        from_pretrained(NAME).save_pretrained(saved := tmp_path / f"saved{len(hub.failing)}")
        assert (saved / tools).read_text() == tools


def test_offline_the_cache_is_all_there_is(hub, monkeypatch):
    for name in ("config.json", "model.safetensors"):
        hf_hub_download(NAME, name)
    hub.asked.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert (stop_tokens(), hub.asked) == (None, [])
    with pytest.raises(FileNotFoundError, match="HF_HUB_OFFLINE"):
        from_pretrained("someone/else")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    assert stop_tokens() == (3, 4)
