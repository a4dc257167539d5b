"""The order of the packages, the trusted files and the public names are as docs/architecture.md says."""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys

import pytest

import nonvacuous as nv
from tests.support import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
REFERENCE = (ROOT / "docs/api.rst").read_text(encoding="utf-8")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "nonvacuous").rglob("*.py")
}


def section(title):
    return PAGE.partition(f"## {title}\n")[2].partition("\n## ")[0]


def imports(path):
    """Each module or name of the package that a file imports, inside functions too."""
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (
                prefix + each.name for each in node.names if (prefix + each.name).startswith("nonvacuous")
            )


GRAPH = {
    module: {name if name in FILES else name.rpartition(".")[0] for name in imports(path)}
    for module, path in FILES.items()
}


def public_names():
    """The full name of each class and function in the reference, with what it names."""
    for name in re.findall(r"^\.\. auto(?:class|function|exception):: ([\w.]+)", REFERENCE, re.MULTILINE):
        module, _, last = (name if "." in name else f"nonvacuous.{name}").rpartition(".")
        yield f"{module}.{last}", getattr(importlib.import_module(module), last)
    for module, listed in re.findall(r"automodule:: (\S+)\n +:members:(.*)", REFERENCE):
        found = importlib.import_module(module)
        for name in listed.replace(",", " ").split() or found.__all__:
            yield f"{module}.{name}", getattr(found, name)


def test_no_import_runs_in_a_circle():
    assert len(list(graphlib.TopologicalSorter(GRAPH).static_order())) == len(FILES)


def test_each_part_imports_only_those_above_it():
    rows = re.findall(r"^\| (`.*?) \|", section("Layers"), re.MULTILINE)
    order = [name for row in rows for name in re.findall(r"`(\w+)", row)]
    assert set(order) == {name.split(".")[1] for name in FILES if name != "nonvacuous"}
    for module in FILES.keys() - {"nonvacuous"}:
        part = module.split(".")[1]
        # The package itself loads every public name, so only the command line may import it.
        others = {f"{name}.cli".split(".")[1] for name in GRAPH[module]}
        assert others <= set(order[: order.index(part) + 1]), module


@pytest.mark.parametrize(
    ("part", "unknown"),
    [("families", "tracing"), ("risks", "families"), ("training", "certificates"), ("tables", "models")],
)
def test_what_a_part_knows_nothing_of(part, unknown):
    own = [names for module, names in GRAPH.items() if module.startswith(f"nonvacuous.{part}")]
    assert not [name for names in own for name in names if name.startswith(f"nonvacuous.{unknown}")]


def test_the_trusted_files_are_all_that_a_stochastic_certificate_imports():
    rows = re.findall(r"^\| `(\w+)` \| (.*?) \|", section("What must be trusted"), re.MULTILINE)
    listed = {
        f"nonvacuous.{part}.{name.replace('/', '.')}"
        for part, row in rows
        for name in re.findall(r"`(\S+)\.py`", row)
    }
    reached, waiting = set(), ["nonvacuous.proof.certify"]
    while waiting:
        reached.add(module := waiting.pop())
        waiting += GRAPH[module] - reached
    assert listed == reached - {"nonvacuous.core"}


def test_verify_loads_neither_training_nor_a_reader_of_tables():
    code = "import sys, nonvacuous as nv; assert 'jax' not in sys.modules; nv.verify; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True
    ).stdout
    assert "nonvacuous.runs.verify" in loaded
    assert not re.search(r"nonvacuous\.(training|tables|datasets|recipes)|pooch|pandas", loaded)


def test_the_scripts_import_public_names_alone():
    public = {name for name, _ in public_names()}
    public |= {name.rpartition(".")[0] for name in public} | {"nonvacuous.progress.Progress"}
    public |= {"nonvacuous.recipes.COLUMNS", "nonvacuous.recipes.RECIPES"}
    used = {name for path in (ROOT / "experiments").rglob("*.py") for name in imports(path)}
    assert used <= public


def test_the_reference_has_every_public_name():
    assert {name for name, _ in public_names() if name.count(".") == 1} == {
        f"nonvacuous.{each}" for each in nv.__all__
    }


@pytest.mark.parametrize(
    "name", [name for name, each in public_names() if callable(each) and not inspect.isclass(each)]
)
def test_a_public_function_documents_its_arguments_and_result_and_has_an_example(name):
    function = dict(public_names())[name]
    arguments, _, rest = inspect.getdoc(function).split("Args:")[-1].partition("Returns:")
    assert set(inspect.signature(function).parameters) <= set(re.findall(r"(\w+)[,:]", arguments))
    assert ">>>" in rest
