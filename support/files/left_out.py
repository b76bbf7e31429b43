"""What a folder may hold that is no text of the user's to learn or quote: secrets, metadata, and our own output."""

import re
from pathlib import Path

from support.files import decoding
from support.files.disk import is_ours

_METADATA = ("dataset_info.json", "dataset_infos.json", "dataset_dict.json")
_MODEL_FILE = re.compile(r".*\.(json|jinja|model)|README\.md|merges\.txt|vocab\.txt")
_PRIVATE_NAME = re.compile(
    r"(?i)(.*\.)?env(\.(local|bak|dev|prod)\w*)?|.*\.(pem|key|p12|pfx|ppk|jks|kdbx|tfvars|tfstate)|id_(rsa|dsa|ecdsa|ed25519)\w*"
    r"|(.*[-_.])?(credentials?|secrets?|kubeconfig|htpasswd|netrc)([-_.].*)?\.(json|ya?ml|toml|ini|cfg|conf|xml)"
    r"|\.?(credentials|secrets|passwords?|api[-_]?keys?|kubeconfig|htpasswd|netrc)(\.(txt|csv|json|xlsx))?"
)
_KEYS = (  # a private key, and the access tokens of AWS, GitHub, Hugging Face, Slack, and OpenAI or Anthropic
    r"PRIVATE KEY( BLOCK)?-----[\s\S]{0,200}?[A-Za-z0-9+/]{40}",
    r"AKIA(?!\w*EXAMPLE)[A-Z0-9]{16}\b",
    *(
        rf"{start}(?<![\w/-]{start})(?=[\w-]*[A-Z])(?=[\w-]*[a-z])[\w-]{{32}}"
        for start in ("ghp_", "github_pat_", "hf_", "xox[bp]-", "sk-")
    ),
)
_SETTINGS = ("", ".ini", ".cfg", ".conf", ".yaml", ".yml", ".toml", ".properties")
_PASSWORD = re.compile(r"(?im)^[\w .-]*(password|passwd|secret|secret_\w*key|api_?key|[_.-]token) *[=:] *[^\s$<{]{6,}$")
_SEARCHED = 1 << 20  # bytes: a larger file is a data set, which one stray key must not cost


def why(path: Path) -> str | None:
    """Why a file that was found in a folder is left out, in words that follow a number."""
    is_exported = _MODEL_FILE.fullmatch(path.name) and any(path.parent.glob("model*.safetensors"))
    if is_ours(path) or is_exported or path.name.startswith("events.out.tfevents"):
        return "from a run or a model"
    if path.name in _METADATA or (path.name == "state.json" and path.with_name("dataset_info.json").exists()):
        return "with a data set's metadata"
    return "that may hold secrets (name one to have it read)" if _is_private(path) else None


def why_folder(folder: Path) -> str | None:
    """The downloads of another data folder."""
    record = folder.parent / "corpus.json"
    return "among the downloads" if folder.name == "downloads" and record.is_file() and is_ours(record) else None


def _is_private(path: Path) -> bool:
    if _PRIVATE_NAME.fullmatch(path.name) or _PRIVATE_NAME.fullmatch(path.resolve().name):
        return True
    text = decoding.head(path, _SEARCHED) if path.stat().st_size <= _SEARCHED else ""
    return any(re.search(key, text) for key in _KEYS) or bool(path.suffix in _SETTINGS and _PASSWORD.search(text))
