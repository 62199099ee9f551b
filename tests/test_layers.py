"""Imports point down the table in docs/architecture.md."""

import ast
import re
from graphlib import TopologicalSorter

from tests.servers import ROOT

ROWS = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/architecture.md").read_text(encoding="utf-8"), re.MULTILINE)
DEPTH = {name: depth for depth, row in enumerate(ROWS) for name in re.findall(r"`(\w+)", row)}


def imports():
    """By the first name under modules/, and with those inside functions. Other packages go by their own name."""
    found = {}
    for path in (ROOT / "modules").rglob("*.py"):
        names = found.setdefault(own := path.relative_to(ROOT / "modules").parts[0].removesuffix(".py"), set())
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                paths = (f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".") for alias in node.names)
                names |= {name.removeprefix("modules.").partition(".")[0] for name in paths} - {own}
    del found["__init__"]
    return found


def test_imports_point_down_and_form_no_circle():
    graph = imports()
    assert graph.keys() == DEPTH.keys()
    assert [(own, name) for own, names in graph.items() for name in names if DEPTH.get(name, 99) < DEPTH[own]] == []
    TopologicalSorter(graph).prepare()


def test_only_the_top_layers_know_the_web():
    web = {"gradio", "fastapi", "starlette", "uvicorn"}
    assert {own for own, names in imports().items() if names & web} == {"app", "api", "ui"}
