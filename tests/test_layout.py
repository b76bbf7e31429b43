"""The rules that keep the code readable."""

import ast
import graphlib
import shutil
import subprocess
import sys

from conftest import ROOT

MOST_AT_THE_TOP, MOST_IN_ALL = 1_800, 13_720  # lines of Python: in the seven files, and everywhere but in tests/
FOLDERS = ["support", "extras", "lessons", "bench", "exercises"]
PATHS = [*ROOT.glob("*.py"), *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in PATHS
}

# Each part may import itself, and the parts that are listed beside it. "support" alone has only UserError.
LIBRARY = "support support.cli support.files support.demo support.corpus support.chats support.machine support.runs"
CORE = f"model muon tokenizer {LIBRARY} support.shortcuts"
STAGES = f"{CORE} sample train sft"
EXTRAS = f"{STAGES} extras.shared extras.huggingface extras.search extras"
MAY_IMPORT = {
    "model": "",
    "muon": "",
    "tokenizer": "",
    "support": "",
    "support.cli": "support tokenizer",
    "support.files": "support support.cli",
    "support.demo": "support support.cli support.files",
    "support.corpus": "support support.cli support.files support.demo tokenizer",
    "support.chats": "support support.cli support.files tokenizer",
    "support.machine": "support support.cli model muon",
    "support.runs": f"{LIBRARY} model tokenizer",
    "support.shortcuts": "support support.cli support.machine support.runs model",
    "sample": CORE,
    "train": f"{CORE} sample",
    "sft": STAGES,
    "tpu_train": STAGES,
    "extras.shared": STAGES,
    "extras.huggingface": f"{LIBRARY} model tokenizer",
    "extras.search": f"{STAGES} extras.shared extras.huggingface extras.t5",  # T5's encoder is one of the embedders
    "extras": EXTRAS,
    "lessons": STAGES,
    "bench": EXTRAS,
    "exercises": EXTRAS,
}


def part_of(name):
    while name not in MAY_IMPORT and "." in name:
        name = name.rpartition(".")[0]
    return name


def is_allowed(name, other):
    return not {other, part_of(other)}.isdisjoint([part_of(name), *MAY_IMPORT[part_of(name)].split()])


def lines(paths):
    return sum(len(path.read_bytes().splitlines()) for path in paths)


def imports(tree):
    """Each (module, name) that is imported, inside functions too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in SOURCES else (node.module, alias.name)


def test_the_top_level_is_seven_short_files():
    paths = list(ROOT.glob("*.py"))
    assert len(paths) == 7 and lines(paths) <= MOST_AT_THE_TOP


def test_the_whole_is_short():
    assert lines(PATHS) <= MOST_IN_ALL


def test_imports_point_one_way():
    assert {part_of(name) for name in SOURCES} == MAY_IMPORT.keys()
    assert [path.name for path in ROOT.glob("support/*.py")] == ["__init__.py"]  # the rest belongs in its packages
    graph = {name: {module for module, _ in imports(tree) if module in SOURCES} for name, tree in SOURCES.items()}
    assert not [(name, other) for name, others in graph.items() for other in others if not is_allowed(name, other)]
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle


def loaded_by_name(tree):
    """The texts in each call that loads a module, and in the module's constants that such a call mentions."""
    constants = {ast.unparse(node.targets[0]): node.value for node in tree.body if isinstance(node, ast.Assign)}
    for call in (node for node in ast.walk(tree) if isinstance(node, ast.Call)):
        if ast.unparse(call.func).rpartition(".")[2] in ("import_module", "__import__", "run_module", "need"):
            for node in ast.walk(call):
                inside = ast.walk(constants.get(getattr(node, "id", ""), node))
                yield from (one.value for one in inside if isinstance(one, ast.Constant))


def test_only_two_modules_are_loaded_by_name_against_that_order():
    loaded = {(name, other) for name, tree in SOURCES.items() for other in loaded_by_name(tree) if other in SOURCES}
    against = {pair for pair in loaded if not is_allowed(*pair)}
    assert against == {("tokenizer", "support.corpus.imported_tokenizer"), ("support.runs.checkpoint", "extras.relm")}


def test_no_module_takes_anothers_private_names():
    taken = []
    for name, tree in SOURCES.items():
        ours = [(module, part) for module, part in imports(tree) if module in SOURCES]
        taken += [(name, part) for _, part in ours if part and part.startswith("_")]
        modules = {module.split(".")[-1] for module, part in ours if not part}
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in modules and node.attr[0] == "_":
                taken.append((name, node.attr))
    assert not taken


def test_three_files_work_when_copied_out_alone():
    for name in ("model.py", "muon.py", "tokenizer.py"):
        shutil.copy(ROOT / name, name)
    program = """
import torch, model, muon, tokenizer
tok = tokenizer.Tokenizer.train(["a cat sat"], 300)
gpt, x = model.GPT(model.Config(vocab=len(tok))), torch.tensor([tok.encode("a cat")])
gpt(x, x)[1].backward()
muon.Muon([gpt.blocks[0].ffn.down.weight]).step()
assert gpt.blocks[0].ffn.down.weight.any()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
