"""An http(s) URL to a file on disk."""

from __future__ import annotations

import email.utils
import hashlib
import http.client
import importlib.util
import os
import re
import shutil
import ssl
import time
import urllib.error
import urllib.parse
import urllib.request
from pathlib import Path
from typing import Any

from support import UserError
from support.cli.console import need, note, progress
from support.files.locking import lock

TIMEOUT = 30.0  # seconds of silence
PAUSES = (1.0, 2.0, 4.0)  # before each retry that follows no progress
LONGEST_WAIT = 900.0  # seconds that a server may ask for
HUB = "https://huggingface.co/"

_HUB_FILE = re.compile(r"(?:(dataset|space)s/)?([^/]+(?:/[^/]+)?)/resolve/(refs/[^/]+/[^/]+|[^/]+)/([^?#]+)")
_NETWORK_ERRORS = (urllib.error.URLError, http.client.HTTPException, ssl.SSLError, ConnectionError, TimeoutError)
_UNVERSIONED = "unversioned"


class _Redirects(urllib.request.HTTPRedirectHandler):
    def http_error_308(self, request: Any, file: Any, code: int, *rest: Any) -> Any:
        return self.http_error_307(request, file, 307, *rest)  # Python 3.10 does not follow it


def download(url: str, folder: Path) -> Path:
    """Fetch a URL unless it is there already. A file gets its name only when it is whole."""
    name = re.sub(r"[^\w.-]", "_", urllib.parse.unquote(urllib.parse.urlsplit(url).path).rpartition("/")[2])
    path = folder / f"{hashlib.sha256(url.encode()).hexdigest()[:12]}-{name[-60:]}"
    if path.exists():
        return path
    with lock(folder, wait=True):
        if not path.exists():  # the run that we waited for may have fetched it
            note(f"downloading {url}")
            on_hub = _HUB_FILE.match(url.removeprefix(HUB)) if url.startswith(HUB) else None
            if on_hub and importlib.util.find_spec("huggingface_hub"):
                _from_hub(url, on_hub, path)
            else:
                _from_server(url, path)
    return path


def _from_hub(url: str, parts: re.Match[str], path: Path) -> None:
    """The Hub's own library resumes, waits, and knows the user's login."""
    kind, (repo, revision, name) = parts[1], map(urllib.parse.unquote, parts.group(2, 3, 4))
    fetch, scratch = need("huggingface_hub").hf_hub_download, path.with_name(f".{path.name}.hub")
    try:
        fetched = fetch(repo, name, repo_type=kind, revision=revision, local_dir=scratch)
    except Exception as error:  # the library passes on its HTTP client's errors, which share no base class
        cause = (str(error).strip() or type(error).__name__).splitlines()[0][:150]
        status = getattr(getattr(error, "response", None), "status_code", None)
        raise UserError(f"could not download {url}: {cause}. {_advice(url, status)}") from None
    os.replace(fetched, path)
    shutil.rmtree(scratch)


def _from_server(url: str, path: Path) -> None:
    """Try until the file is whole, or until several tries in a row have got no further."""
    pauses, furthest = list(PAUSES), 0
    try:
        while True:
            try:
                return _fetch(url, path)
            except _NETWORK_ERRORS as error:
                if _kept(path) > furthest > 0:
                    pauses = list(PAUSES)
                furthest = max(furthest, _kept(path))
                status = error.code if isinstance(error, urllib.error.HTTPError) else None
                if status == 416:  # what we kept is no beginning of this file
                    _discard(path)
                if (status and status < 500 and status not in (408, 416, 429)) or not pauses:
                    raise UserError(f"could not download {url}: {error}. {_advice(url, status)}") from None
                pause = max(pauses.pop(0), _retry_after(error))
                if pause > LONGEST_WAIT:
                    raise UserError(f"{url} asks us to wait for {pause / 60:,.0f} minutes: try again then") from None
                note(f"{error}; trying again in {pause:.0f} s")
                time.sleep(pause)
    finally:
        _partial(path, _UNVERSIONED).unlink(missing_ok=True)  # a later run could not tell if the file has changed


def _fetch(url: str, path: Path) -> None:
    """One try, from where the last one stopped."""
    kept = _kept(path)
    with urllib.request.build_opener(_Redirects).open(_request(url, kept), timeout=TIMEOUT) as response:
        version = response.headers["ETag"] or response.headers["Last-Modified"]
        partial = _partial(path, hashlib.sha256(version.encode()).hexdigest()[:12] if version else _UNVERSIONED)
        size = response.length
        if response.status == 206:
            span = re.fullmatch(rf"bytes {kept}-\d+/(\d+)", response.headers["Content-Range"] or "")
            if not span or (kept and not partial.exists()):
                _discard(path)
                raise ConnectionError("the file has changed since its download began")
            size = int(span[1])
        else:
            _discard(path)
        with partial.open("ab") as file, progress(total=size, initial=file.tell(), unit="B", unit_scale=True) as bar:
            while block := response.read1(1 << 16):
                bar.update(file.write(block))
            file.flush()
            os.fsync(file.fileno())
            if size is not None and file.tell() != size:  # a dropped connection reads like the end
                raise ConnectionError(f"the connection dropped after {file.tell():,} of {size:,} bytes")
        if problem := _not_a_file(partial, response.headers.get_content_type(), path.suffix):
            _discard(path)
            raise UserError(f"{url} is {problem}: use the file's raw or download link")
    os.replace(partial, path)


def _request(url: str, start: int) -> urllib.request.Request:
    quoted = urllib.parse.quote(url, safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(quoted, headers={"User-Agent": "flatgpt"})
    if start:
        request.add_header("Range", f"bytes={start}-")
    if url.startswith(HUB) and (token := os.environ.get("HF_TOKEN", "").strip()):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _not_a_file(reply: Path, content_type: str, ending: str) -> str | None:
    with reply.open("rb") as file:
        start = file.read(1024)
    is_page = content_type == "text/html" or re.match(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)\b", start)
    if is_page and ending.lower() not in (".html", ".htm"):
        return "a web page, not a file"
    return None if start else "empty"


def _advice(url: str, status: int | None) -> str:
    if status not in (401, 403):
        return "Check the URL and the network"
    if url.startswith(HUB):
        return "If it is private or gated, accept its terms on the Hub, and set HF_TOKEN to a token that may read it"
    return "The server wants a login: download the file yourself, and pass its path"


def _retry_after(error: Exception) -> float:
    """The seconds that the server asks us to wait, which it gives as a number or as a date."""
    asked = (error.headers["Retry-After"] or "").strip() if isinstance(error, urllib.error.HTTPError) else ""
    if asked.isdecimal():
        return float(asked)
    date = email.utils.parsedate_tz(asked)
    return email.utils.mktime_tz(date) - time.time() if date else 0.0


def _partial(path: Path, version: str) -> Path:
    """An unfinished download is named after the file's version, so that two versions are never joined."""
    return path.with_name(f".{path.name}.{version}.flatgpt-partial")


def _kept(path: Path) -> int:
    return sum(partial.stat().st_size for partial in path.parent.glob(_partial(path, "*").name))


def _discard(path: Path) -> None:
    for partial in path.parent.glob(_partial(path, "*").name):
        partial.unlink()
