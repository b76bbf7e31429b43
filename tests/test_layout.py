"""The rules that keep the code readable."""

import ast
import graphlib
import shutil
import subprocess
import sys

from conftest import ROOT

SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for pattern in ("*.py", "support/**/*.py", "extras/**/*.py")
    for path in ROOT.glob(pattern)
}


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
    lengths = [len(path.read_bytes().splitlines()) for path in ROOT.glob("*.py")]
    assert len(lengths) == 7 and sum(lengths) <= 1800


def test_imports_point_one_way():
    def layer(name):
        return 0 if name in ("model", "muon", "tokenizer") else {"support": 1, "extras": 3}.get(name.split(".")[0], 2)

    graph = {name: {module for module, _ in imports(tree) if module in SOURCES} for name, tree in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    assert not [(name, other) for name, others in graph.items() for other in others if layer(other) > layer(name)]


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
