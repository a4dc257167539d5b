"""The package's parts import one another in one order, and its public names are documented."""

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

# Each part imports only from those before it.
PARTS = (
    *("core", "progress", "bounds", "inputs", "risks", "families", "variances", "wording", "checks"),
    "baselines",
    "proof",
    *(
        "distributions",
        "predictions",
        "models",
        "datasets",
        "training",
        "variants",
        "pretrained",
        "run",
        "deterministic",
        "kinds",
    ),
    *("runs", "pipeline", "finetuning", "recipes", "tables", "sklearn", "report", "plots", "cli", "__main__"),
)
# What users call in an early part, and which hands over to a later part when it is called.
HANDOVERS = {
    ("proof.prior", "training"),
    ("proof.kind", "predictions"),
    ("proof.certify", "predictions"),
    ("run", "runs"),
    ("runs.data_on_disk", "tables"),
    ("recipes.own_tables", "tables"),
}
REFERENCE = (ROOT / "docs/api.rst").read_text(encoding="utf-8")
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in (ROOT / "nonvacuous").rglob("*.py")
}


def statements(node, *, in_functions):
    """The nodes that run, without those under `if TYPE_CHECKING:`."""
    for child in ast.iter_child_nodes(node):
        only_types = isinstance(child, ast.If) and ast.unparse(child.test) == "TYPE_CHECKING"
        if not only_types and (in_functions or not isinstance(child, ast.FunctionDef)):
            yield child
            yield from statements(child, in_functions=in_functions)


def imports(path, *, in_functions=True):
    """The full name of each module or name of the package that a file imports."""
    for node in statements(ast.parse(path.read_text(encoding="utf-8")), in_functions=in_functions):
        if isinstance(node, ast.Import | ast.ImportFrom):
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = [prefix + each.name for each in node.names]
            yield from (name for name in names if name.startswith("nonvacuous"))


def imported_modules(module, *, in_functions):
    names = imports(FILES[module], in_functions=in_functions)
    return {name if name in FILES else name.rpartition(".")[0] for name in names}


def part_of(module):
    # Checkpoints are migrated too, so that file must import no more than the core.
    if module == "nonvacuous.runs.migrate":
        return "core"
    # The package itself loads every public name, so only the command line may import it.
    return "cli" if module == "nonvacuous" else module.split(".")[1]


def later_parts(module, *, in_functions):
    parts = {part_of(each) for each in imported_modules(module, in_functions=in_functions)}
    return {part for part in parts if PARTS.index(part) > PARTS.index(part_of(module))}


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
    graph = {module: imported_modules(module, in_functions=False) for module in FILES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(FILES)


def test_each_part_imports_only_those_before_it():
    assert {module: later for module in FILES if (later := later_parts(module, in_functions=False))} == {}
    when_called = {
        (module.removeprefix("nonvacuous."), part)
        for module in FILES
        for part in later_parts(module, in_functions=True)
    }
    assert when_called == HANDOVERS


def test_no_private_module_of_jax_is_named():
    assert [module for module, path in FILES.items() if "jax._src" in path.read_text(encoding="utf-8")] == []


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
