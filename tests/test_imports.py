"""The directions of docs/architecture.md, and what importing the package costs."""

import ast
import configparser
import graphlib
import re
import subprocess
import sys
from importlib.metadata import packages_distributions
from pathlib import Path

import pytest

import torchmtl

PACKAGE = Path(torchmtl.__file__).parent
BELOW_ESTIMATORS = {"data", "kernels", "solvers", "risk", "report", "training", "validation", "estimator", "threads"}
BELOW_ESTIMATORS |= {"rows", "progress"}
MAY_IMPORT = {
    "files": set(),
    "progress": set(),
    "threads": {"progress"},
    "migrate": set(),
    "estimator": {"migrate"},
    "kernels": set(),
    "rows": {"kernels", "solvers"},
    "data": {"files", "rows"},
    "solvers": {"kernels", "threads", "progress"},
    "risk": {"kernels", "solvers"},
    "report": {"risk", "solvers", "files", "progress"},
    "training": {"report", "solvers", "estimator", "threads", "progress"},
    "validation": {"data", "solvers", "risk", "kernels", "rows", "progress"},
    "gp": BELOW_ESTIMATORS - {"data", "report", "risk"},
    "questions": {"data", "kernels", "solvers", "risk", "validation", "report", "rows", "progress"},
    "multitask": BELOW_ESTIMATORS | {"gp", "questions"},
    "transfer": BELOW_ESTIMATORS | {"gp", "questions", "multitask"},
    "botorch": {"multitask", "transfer", "questions"},
    "persistence": {"torchmtl", "estimator", "files"},
    "sklearn": {"torchmtl", "data", "gp"},
    "cli": BELOW_ESTIMATORS | {"torchmtl", "files", "migrate", "gp"},
    "__init__": {"kernels", "multitask", "transfer", "estimator", "persistence"},
    "__main__": {"cli"},
}
HEAVY = {"lightning", "pytorch_lightning", "pandas", "matplotlib", "tensorboard", "sklearn"}
PARTS = sorted({path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")})


def imports(part):
    """The modules named by a part's import statements, wherever they stand."""
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{path} has a relative import"
                submodules = [f"torchmtl.{alias.name}" for alias in node.names if alias.name in PARTS]
                yield from submodules if node.module == "torchmtl" and submodules else [node.module]


def libraries(part):
    return {name.split(".")[0] for name in imports(part)} - {"torchmtl"}


def loaded_by(code):
    code += "\nimport sys; print(*sys.modules)"
    return set(subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True).stdout.split())


@pytest.mark.parametrize("part", PARTS)
def test_imports_point_down(part):
    ours = {name.removeprefix("torchmtl.").split(".")[0] for name in imports(part) if name.startswith("torchmtl")}
    assert ours <= MAY_IMPORT[part] | {part}
    assert not libraries(part) & {"experiments", "tests"}


@pytest.mark.parametrize("part", ["kernels", "solvers", "risk"])
def test_the_numerical_parts_use_no_heavy_library(part):
    assert not libraries(part) & HEAVY


def test_solvers_use_no_optimiser():
    assert not [
        path.name
        for path in PACKAGE.glob("solvers/*.py")
        if re.search(r"optim\b|backward\(|autograd\.grad", path.read_text("utf-8"))
    ]


def test_no_module_imports_itself_by_way_of_others():
    names = {
        ".".join(("torchmtl", *path.relative_to(PACKAGE).with_suffix("").parts)): path for path in PACKAGE.rglob("*.py")
    }

    def needs(path):
        found = [
            node for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))) if isinstance(node, ast.ImportFrom)
        ]
        return {name for node in found for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")}

    assert (
        len(list(graphlib.TopologicalSorter({n: needs(p) & names.keys() for n, p in names.items()}).static_order()))
        > 99
    )


def test_only_an_estimator_reads_its_private_fit():
    reach = re.compile(r"(?<!\bself)\._(fitted|fitted_state|store)\b")
    assert not [path.name for path in PACKAGE.rglob("*.py") if reach.search(path.read_text(encoding="utf-8"))]


def test_the_default_fits_need_neither_lightning_nor_the_papers_methods():
    loaded = loaded_by(
        "import torch, torchmtl as tm; x = torch.linspace(0, 6, 60); y = x.sin() + (40 * x).cos() / 9\n"
        "for kernel in (None, 'rbf'): tm.MultiTaskRegressor(kernel).fit(x, y, torch.arange(60) % 2).report()\n"
        "tm.TransferRegressor().fit(x, y, x[:50], y[:50]).report()"
    )
    assert not loaded & {"lightning", "torchmtl.transfer.papers"}


def test_the_requirements_are_what_the_package_imports():
    def normal(name):
        return re.match(r"[\w-]+", name)[0].lower().replace("_", "-")

    setup, owners = configparser.ConfigParser(), packages_distributions()
    setup.read(PACKAGE.parent / "setup.cfg")
    imported = {name for part in PARTS for name in libraries(part)} - sys.stdlib_module_names - {"openpyxl", "botorch"}
    assert {normal(owners[name][0]) for name in imported} == set(
        map(normal, setup["options"]["install_requires"].split())
    )


def test_importing_the_estimators_loads_no_heavy_library():
    loaded = loaded_by("from torchmtl import *; import torchmtl.transfer.baselines, torchmtl.risk")
    assert "torchmtl.transfer.regressor" in loaded
    assert not loaded & HEAVY


def test_importing_the_package_and_its_command_does_not_load_torch():
    assert not loaded_by("import torchmtl, torchmtl.cli") & (HEAVY | {"torch", "numpy"})


def test_type_checkers_see_every_public_name():
    tree = ast.parse((PACKAGE / "__init__.py").read_text(encoding="utf-8"))
    block = next(node for node in tree.body if isinstance(node, ast.If))
    declared = {alias.asname: node.module for node in block.body for alias in node.names}
    assert declared == {name: getattr(torchmtl, name).__module__ for name in torchmtl.__all__}


def test_the_commands_import_only_what_they_use(tmp_path):
    table, run = tmp_path / "rows.csv", tmp_path / "run"
    table.write_text("x,y,site\n" + "".join(f"{at % 7},{at * 37 % 11},{'ab'[at % 2]}\n" for at in range(30)))

    def loaded(*words):
        return loaded_by(f"from torchmtl.cli import main; assert not main({list(map(str, words))})")

    assert not loaded("fit", table, "--target", "y", "--task", "site", "--out", run) & {"lightning", "gpytorch"}
    assert not loaded("predict", run, table, "--out", tmp_path / "p.csv") & (HEAVY - {"pandas"} | {"gpytorch"})
