"""Imports point one way, and the reference stands alone."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "epmoe"
# A part may import only parts on lower levels.
LEVELS = [
    {"reference", "errors", "limits", "formats"},
    {"kernels", "checkpoints", "options"},
    {"norm"},
    {"staging", "router"},
    {"comm", "compute", "unfinalized"},
    {"masked"},
    {"weights"},
    {"selfcheck"},
    {"fallback"},
    {"experts", "memory"},
    {"call", "loading"},
    {"launcher", "share", "ops", "gradients"},
    {"pipeline"},
    {"prepared", "handle", "upkeep"},
    {"layer"},
    {"support"},
    {"__init__"},
    {"integrations"},
    {"cli"},
    {"__main__"},
]
LEVEL = {part: level for level, parts in enumerate(LEVELS) for part in parts}


def parts_imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
        for package, part, *_ in (f"{name}.".split(".") for name in names):
            if package == "epmoe":
                yield part if part in LEVEL else "__init__"


@pytest.mark.parametrize("part", sorted(LEVEL))
def test_imports_point_down(part):
    paths = [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]
    imported = {other for path in paths for other in parts_imported(path)} - {part}
    assert paths and all(LEVEL[other] < LEVEL[part] for other in imported), imported
    assert "reference" not in imported or part in ("cli", "integrations", "selfcheck", "__init__")
