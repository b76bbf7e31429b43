import email.utils
import http.server
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import chat, log, pretrain, prose
from test_tokenizer import users_model

from support import UserError, chats, files
from support.files import download

BODY = prose(200).encode()


@pytest.fixture
def server(monkeypatch):
    """A local server that meets each request with the next of its `faults`, and then behaves."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            state.requests.append(self.headers)
            fault = state.faults.pop(0) if state.faults else None
            body = {"/c.csv": b"q,a\nhi,yes\n", "/my.model": model}.get(self.path.partition("?")[0], state.body)
            body = {"empty": b"", "untyped page": b"\n<!DOCTYPE html><p>Log in"}.get(fault, body)
            if fault == "silence":
                return time.sleep(0.4)
            start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if state.ranges else 0
            self.send_response(fault if isinstance(fault, int) else 206 if start else 200)
            headers = {"Location": "/moved.txt", "Content-Length": len(body) - start, **state.headers}
            headers |= {"Content-Type": "text/html"} if fault == "page" else {}
            headers |= {"Content-Range": f"bytes {start}-{len(body) - 1}/{len(body)}"} if start else {}
            for name, value in headers.items():
                self.send_header(name, str(value))
            self.end_headers()
            self.wfile.write(body[start : start + 100] if fault == "drop" else body[start:])

        def log_message(self, *args):
            pass

    state, model = SimpleNamespace(faults=[], requests=[], headers={}, body=BODY, ranges=False), users_model()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("HF_TOKEN", "made-up")
    monkeypatch.setattr(download, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(download, "TIMEOUT", 0.3)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        state.url = f"http://127.0.0.1:{running.server_port}"
        yield state
        running.shutdown()


def fetch(server, name="a.txt"):
    return files.local(f"{server.url}/{name}", Path("data")).read_bytes()


def test_redirects_and_retries_then_no_second_download(server):
    server.faults += [503, "silence", "drop", 302, 308]
    assert fetch(server, "a b é.txt") == BODY
    server.faults += [404]
    assert fetch(server, "a b é.txt") == BODY and server.faults == [404]


@pytest.mark.parametrize(
    ("trouble", "says"),
    [("drop", "dropped"), (404, "404"), (403, "login"), ("page", "page"), ("untyped page", "page"), ("empty", "empty")],
)
def test_a_failed_download_leaves_nothing(server, trouble, says):
    server.faults += [trouble] * 4
    with pytest.raises(UserError, match=says):
        fetch(server)
    assert not list(Path("data/downloads").iterdir())


def test_a_download_goes_on_from_where_it_dropped_for_as_long_as_it_gains(server):
    server.ranges, server.faults = True, ["drop"] * 6
    assert fetch(server) == BODY and server.requests[-1]["Range"] == "bytes=600-"


@pytest.mark.parametrize(
    ("version", "body", "asked"), [("one", BODY, "bytes=100-"), ("two", BODY[::-1], None)], ids=[0, 1]
)
def test_a_later_run_resumes_only_the_same_version(server, version, body, asked):
    server.ranges, server.faults, server.headers = True, ["drop", 404], {"ETag": "one"}
    with pytest.raises(UserError):
        fetch(server)
    server.headers, server.body = {"ETag": version}, body
    assert fetch(server) == body and server.requests[-1]["Range"] == asked
    assert len(list(Path("data/downloads").iterdir())) == 1


def test_retry_after_is_honoured(server, monkeypatch):
    slept = []
    monkeypatch.setattr(time, "sleep", slept.append)
    for number, wait in enumerate([60, email.utils.formatdate(time.time() + 60, usegmt=True)]):
        server.faults, server.headers = [429], {"Retry-After": wait}
        assert fetch(server, number) == BODY
    assert slept == pytest.approx([60, 60], abs=9)
    server.faults, server.headers = [429], {"Retry-After": 7200}
    with pytest.raises(UserError, match="120 minutes"):
        fetch(server)


def test_the_token_goes_to_the_hub_alone_and_follows_no_redirect(server, monkeypatch):
    fetch(server)
    monkeypatch.setattr(download, "HUB", f"{server.url}/")
    server.faults += [302, 401]
    with pytest.raises(UserError, match="HF_TOKEN"):
        fetch(server, "b.txt")
    assert [request["Authorization"] for request in server.requests] == [None, "Bearer made-up", None]


def test_a_file_on_the_hub_is_left_to_its_library(server, monkeypatch):
    def hub_download(repo, name, repo_type, revision, local_dir):
        local_dir.mkdir()
        (local_dir / "file").write_text(f"{repo_type} {repo} {revision} {name}")
        return str(local_dir / "file")

    monkeypatch.setattr(pytest.importorskip("huggingface_hub"), "hf_hub_download", hub_download)
    monkeypatch.setattr(download, "HUB", f"{server.url}/")
    assert fetch(server, "datasets/me/owls/resolve/main/x/a%20b.txt?download=true") == b"dataset me/owls main x/a b.txt"
    assert not server.requests and len(list(Path("data/downloads").iterdir())) == 1


def test_text_tokenizer_and_chats_take_urls(server):
    pretrain("--steps", 1, "--tokenizer", f"{server.url}/my.model", text=f"{server.url}/a.txt")
    assert len(log()) == 1
    assert chats.read(f"{server.url}/c.csv?download=true") == [chat("hi", "yes")]
