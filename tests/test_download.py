import http.server
import threading
import time
from pathlib import Path

import pytest
from conftest import chat, log, pretrain, prose
from test_tokenizer import users_model

from support import _download, chats, files

BODY = prose(200).encode()


@pytest.fixture
def server(monkeypatch):
    """A local server that meets each request with the next of `faults`, and then behaves."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            fault = faults.pop(0) if faults else None
            body = {"/c.csv": b"q,a\nhi,yes\n", "/my.model": model}.get(self.path.partition("?")[0], BODY)
            if fault == "silence":
                return time.sleep(0.4)
            self.send_response(fault if isinstance(fault, int) else 200)
            self.send_header("Location", "/moved.txt")
            self.send_header("Content-Type", "text/html" if fault == "page" else "text/plain")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body[:100] if fault == "drop" else body)

        def log_message(self, *args):
            pass

    faults, model = [], users_model()
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(_download, "PAUSES", (0, 0, 0))
    monkeypatch.setattr(_download, "TIMEOUT", 0.3)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as running:
        threading.Thread(target=running.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{running.server_port}", faults
        running.shutdown()


def test_redirects_and_retries_then_no_second_download(server):
    address, faults = server
    faults += [503, "silence", "drop", 302, 308]
    assert files.local(f"{address}/a b é.txt", Path("data")).read_bytes() == BODY
    faults += [404]
    assert files.local(f"{address}/a b é.txt", Path("data")).read_bytes() == BODY and faults == [404]


@pytest.mark.parametrize(("trouble", "says"), [(["drop"] * 4, "dropped"), ([404], "404"), (["page"], "web page")])
def test_a_failed_download_leaves_nothing(server, trouble, says):
    address, faults = server
    faults += trouble
    with pytest.raises(ValueError, match=says):
        files.local(f"{address}/a.txt", Path("data"))
    assert not list(Path("data").glob("downloads/*"))


def test_text_tokenizer_and_chats_take_addresses(server):
    address, _ = server
    pretrain("--steps", 1, "--tokenizer", f"{address}/my.model", text=f"{address}/a.txt")
    assert len(log()) == 1
    assert chats.read(f"{address}/c.csv?download=true") == [chat("hi", "yes")]
