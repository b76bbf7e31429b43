"""A URL to a file or folder on disk. It is fetched once, and its password and query are never stored or shown."""

import base64
import hashlib
import http.client
import os
import re
import urllib.parse
import urllib.request
from pathlib import Path
from typing import IO

from filelock import FileLock

from support import UserError
from support.console import blaming, need, note, progress

TIMEOUT = 30.0  # seconds of silence
HUB = "https://huggingface.co/"

_CLEANED = re.compile(r"[^?]*#([0-9a-f]{12})")
_WEB_PAGE = re.compile(rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head)\b")


def without_secrets(url: str) -> str:
    """A URL with no password or query. If it had any, a short hash after a # still finds its download."""
    parts = urllib.parse.urlsplit(url)
    if not parts.query and "@" not in parts.netloc:
        return url
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}#{_hash(url)}"


def file_name(url: str) -> str:
    """What the download is called. A URL that has been through `without_secrets` gives the same name."""
    name = re.sub(r"[^\w.-]", "_", urllib.parse.unquote(urllib.parse.urlsplit(url).path).rpartition("/")[2])
    was_cleaned = _CLEANED.fullmatch(url)
    return f"{was_cleaned[1] if was_cleaned else _hash(url)}-{name[-60:]}"


def fetch(url: str, file: IO[bytes]) -> None:
    plain = without_secrets(url).partition("#")[0]
    if _CLEANED.fullmatch(url):
        raise UserError(f"the download of {plain} is gone, and its query or password was not kept: give the URL again")
    note(f"downloading {plain}")
    try:
        with urllib.request.urlopen(_request(url), timeout=TIMEOUT) as response:
            _save(response, file, file_name(url).lower().endswith((".html", ".htm")))
    except (OSError, ValueError, http.client.HTTPException) as error:
        advice = "Check the URL and the network, or download the file yourself and pass its path"
        if url.startswith(HUB) and getattr(error, "code", None) in (401, 403):
            advice = "If it is private or gated, accept its terms there, and set HF_TOKEN to a token that may read it"
        cause = re.sub(r"\S*[?@]\S*", "...", str(error))  # it may quote the URL
        raise UserError(f"could not download {plain}: {cause}. {advice}") from None


def from_hub(url: str, path: Path) -> None:
    """An hf:// file or folder. The library resumes after a dropped connection, and finished files are kept."""
    if path.exists():
        return
    library, partial = need("huggingface_hub"), path.with_name(f".{path.name}")
    remedy = "Check the name and the network. If it is gated, accept its terms, and set HF_TOKEN."
    with FileLock(f"{partial}.lock"), blaming(f"could not download {url}", remedy):
        if path.exists():  # another run has fetched it meanwhile
            return
        hub = library.HfFileSystem()
        top = hub.resolve_path(url)
        sizes = hub.du(url, total=False)
        if not sizes:
            raise ValueError("there is no such file or folder")
        note(f"downloading {url}: {sum(sizes.values()) / 1e6:,.1f} MB")
        for name in sizes:
            inside = hub.resolve_path(name).path_in_repo
            library.hf_hub_download(
                top.repo_id, inside, repo_type=top.repo_type, revision=top.revision, local_dir=partial
            )
        (partial / top.path_in_repo).replace(path)


def _hash(url: str) -> str:
    return hashlib.sha256(url.encode()).hexdigest()[:12]


def _request(url: str) -> urllib.request.Request:
    login = urllib.parse.urlsplit(url).netloc.rpartition("@")[0]
    quoted = urllib.parse.quote(url.replace(f"//{login}@", "//", 1), safe="%/:=&?~#+!$,;'@()*[]")
    request = urllib.request.Request(quoted, headers={"User-Agent": "flatgpt"})
    if login:
        secret = base64.b64encode(urllib.parse.unquote_to_bytes(login)).decode()
        request.add_unredirected_header("Authorization", f"Basic {secret}")
    if url.startswith(HUB) and (token := os.environ.get("HF_TOKEN", "").strip()):
        request.add_unredirected_header("Authorization", f"Bearer {token}")
    return request


def _save(response: http.client.HTTPResponse, file: IO[bytes], wants_page: bool) -> None:
    size, block = response.length, response.read(1 << 16)
    is_page = response.headers.get_content_type() == "text/html" or _WEB_PAGE.match(block)
    if not block or (is_page and not wants_page):
        raise ValueError("it is a web page, and not the raw file" if block else "it is empty")
    with progress(total=size, unit="B", unit_scale=True) as bar:
        while block:
            bar.update(file.write(block))
            block = response.read(1 << 16)
        if size is not None and file.tell() != size:  # a dropped connection reads like the end
            raise ConnectionError(f"the connection dropped after {file.tell():,} of {size:,} bytes")
