"""The rules that keep the code readable. Size is counted in Python's tokens, so comments and line breaks are free."""

import ast
import graphlib
import io
import shutil
import subprocess
import sys
import tokenize

import pytest
from helpers import ROOT

FOLDERS = ["support", "extras", "lessons", "bench", "exercises"]
SEVEN = sorted(ROOT.glob("*.py"))
PATHS = [*SEVEN, *(path for folder in FOLDERS for path in (ROOT / folder).rglob("*.py"))]
SOURCES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_bytes())
    for path in PATHS
}


def statement_sizes(path):
    """(tokens, whether it is a signature or a table of constants) for each statement but docstrings and imports."""
    text = path.read_text(encoding="utf-8")
    tree, skipped, declarations = ast.parse(text), set(), set()
    for node in ast.walk(tree):
        if isinstance(node, (ast.Import, ast.ImportFrom)) or (
            isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
        ):
            skipped |= {*range(node.lineno, node.end_lineno + 1)}
        elif isinstance(node, ast.FunctionDef):
            declarations.add(node.lineno)
    declarations |= {node.lineno for node in tree.body if isinstance(node, ast.Assign) and is_constant(node)}

    words, first_line, depth = [], 0, 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind = tokenize.tok_name[token.type]
        depth += {"FSTRING_START": 1, "FSTRING_END": -1}.get(kind, 0)  # an f-string is one token, as before 3.12
        if kind == "NEWLINE" and words:
            trailing_commas = sum(a == "," and b in ")]}" for a, b in zip(words, words[1:], strict=False))
            yield len(words) - trailing_commas, first_line in declarations
            words = []
        elif kind in ("NAME", "OP", "NUMBER", "STRING", "FSTRING_END") and not depth and token.start[0] not in skipped:
            first_line = first_line if words else token.start[0]
            words.append(token.string)


def is_constant(assignment):
    return ast.unparse(assignment.targets[0]).isupper()


def tokens(paths):
    return sum(size for path in paths for size, _ in statement_sizes(path))


def imports(tree):
    """Each (module, name) that is imported, inside functions too. What only the type checker reads is never run."""
    run = [node for node in tree.body if not ast.unparse(node).startswith("if TYPE_CHECKING:")]
    for node in ast.walk(ast.Module(run, [])):
        if isinstance(node, ast.Import):
            yield from ((alias.name, None) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            for alias in node.names:
                whole = f"{node.module}.{alias.name}"
                yield (whole, None) if whole in SOURCES else (node.module, alias.name)


@pytest.mark.parametrize(
    ("paths", "most_tokens", "most_long"), [(SEVEN, 15_000, 0.10), (PATHS, 126_200, 0.14)], ids=["seven", "all"]
)
def test_there_is_little_to_read_and_few_statements_have_over_20_tokens(paths, most_tokens, most_long):
    statements = [statement for path in paths for statement in statement_sizes(path)]
    long = [size for size, is_declaration in statements if size > 20 and not is_declaration]
    assert len(SEVEN) == 7 and tokens(paths) <= most_tokens and len(long) <= most_long * len(statements)


def test_pretraining_loads_few_files_and_no_reader_of_tables():
    program = "import sys, train; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).split())
    paths = [path for path, name in zip(PATHS, SOURCES, strict=True) if name in loaded]
    assert "support.readers" not in loaded and 7 < len(paths) <= 22 and tokens(paths) <= 44_400


def test_imports_have_no_cycle_and_nothing_imports_a_lesson():
    graph = {name: {module for module, _ in imports(tree) if module in SOURCES} for name, tree in SOURCES.items()}
    graphlib.TopologicalSorter(graph).prepare()  # raises on a cycle
    for name, others in graph.items():
        folders = {other.partition(".")[0] for other in others}
        assert "lessons" not in folders, name
        if name.partition(".")[0] not in FOLDERS[1:]:
            assert not folders & set(FOLDERS[1:]), name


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
