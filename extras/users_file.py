"""A Python file of the user's own, such as that of --reward or --tools."""

import sys
from pathlib import Path
from types import ModuleType

from support import UserError


def run(path: Path, flag: str, wanted: str) -> ModuleType:
    """The module that the file makes. An error inside it is a bug, and keeps its traceback."""
    if not path.is_file():
        raise UserError(f"--{flag} {path} is not a file: name a Python file that has {wanted}")
    module = sys.modules[f"_{flag}"] = ModuleType(f"_{flag}")
    module.__file__ = str(path)
    sys.path.append(str(path.parent))  # it may import the files beside it
    exec(compile(path.read_bytes(), path, "exec"), vars(module))  # the user wrote this, and a model did not
    return module
