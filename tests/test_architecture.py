"""Imports point one way."""

import ast
import re
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "wcacl_fast"

# What each part may import besides itself, `errors` and `clock`. What those may import, it may too.
BELOW = {
    "__init__": ["sampling"],
    "__main__": ["cli"],
    "train": ["cli"],
    "cli": ["workflows"],
    "sklearn": ["api"],
    "api": ["workflows"],
    "workflows": ["fitting", "serving", "text"],
    "serving": ["inference"],
    "fitting": ["run", "scoring"],
    "scoring": ["inference", "tasks"],
    "run": ["plan"],
    "plan": ["training"],
    "training": ["inference", "tasks", "sampling"],
    "inference": ["hardware"],
    "hardware": ["model", "process"],
    "model": ["kinds", "batching", "ops", "files"],
    "tasks": ["kinds"],
    "kinds": ["data"],
    "data": ["config"],
    "config": ["terms"],
    "batching": ["data"],
    "integrations": ["sampling"],
    "sampling": ["_sampler"],
    "ops": ["_kernels"],
}


def allowed(part):
    return {part, "errors", "clock"}.union(*map(allowed, BELOW.get(part, ())))


def imported(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


@pytest.fixture(scope="module")
def modules():
    found = {path.relative_to(PACKAGE): ast.parse(path.read_bytes()) for path in PACKAGE.rglob("*.py")}
    assert Path("training/loop.py") in found
    return found


def test_each_part_imports_only_those_below_it(modules):
    assert not [
        f"{path} imports {name[1]}"
        for path, tree in modules.items()
        for name in imported(ast.walk(tree))
        if name[0] == "wcacl_fast"
        and name[1:] != ["run", "migrate"]
        and name[1] not in allowed(Path(path.parts[0]).stem)
    ]


def test_migrations_import_nothing_that_imports_them(modules):
    used = {name[1] for name in imported(modules[Path("run/migrate.py")].body) if name[0] == "wcacl_fast"}
    assert used == {"errors", "files"}


def test_code_that_computes_losses_imports_nothing_that_reads_files(modules):
    assert not [
        f"{path} imports data.{name[2]}"
        for path, tree in modules.items()
        for name in imported(ast.walk(tree))
        if (path.parts[0] == "batching" or path == Path("model/objectives.py"))
        and name[:2] == ["wcacl_fast", "data"]
        and name[2] != "examples"
    ]


def test_optional_libraries_are_imported_only_where_they_are_used(modules):
    assert not [
        f"{path} imports {name[0]}"
        for path, tree in modules.items()
        for name in imported(tree.body)
        if name[0] in ("deepspeed", "datasets")
    ]


def test_only_the_migrations_know_the_number_of_a_runs_format():
    """A sampler's state and an export go where the engine does not, and the token cache is never migrated."""
    apart = ("run/migrate.py", "sampling/", "integrations/", "data/cache.py")
    apart += ("workflows/export/onnx_file.py", "serving/metadata.py")
    knows = re.compile(
        r"""(?i:format[ _]\d|release \d)|_FORMAT\b|FORMATS\[|["']format["']\]\)? *(<|>|[=!]=|in\b)"""
    )
    sources = {str(path.relative_to(PACKAGE)): path.read_text() for path in PACKAGE.rglob("*.py")}
    assert knows.search(sources["run/migrate.py"])
    assert not [name for name, text in sources.items() if knows.search(text) and not name.startswith(apart)]
