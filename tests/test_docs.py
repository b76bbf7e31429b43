import re
import shutil

from conftest import ROOT

from support import _flags

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_flags_in_the_docs_commands_exist():
    parsers = {"train": _flags.pretraining(""), "sft": _flags.fine_tuning(""), "sample": _flags.sampling("")}
    parsers["tpu_train"] = _flags.pretraining("", tpu=True)
    text = "\n".join(page.read_text(encoding="utf-8").replace("\\\n", "") for page in PAGES)
    commands = re.findall(r"\b(train|sft|sample|tpu_train)\.py( --[^\n`#]*)", text)
    assert len(commands) > 15
    for name, flags in commands:
        assert set(re.findall(r"--[a-z-]+", flags)) <= parsers[name]._option_string_actions.keys(), flags


def test_the_python_example_runs(trained):
    shutil.copytree(trained, ".", dirs_exist_ok=True)
    names = {}
    exec(re.search(r"```python\n(.*?)```", (ROOT / "docs/formats.md").read_text(encoding="utf-8"), re.DOTALL)[1], names)
    assert names["loss"] > 0 and len(names["optimizer"].state) == len(names["matrices"])
