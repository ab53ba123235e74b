"""Rules for the source that no linter knows."""

import ast
from collections import Counter
from importlib import import_module

import pytest

from spark_dl_ml import ConfigError
from spark_dl_ml._errors import private_name
from tests.pages import ROOT

PACKAGE = ROOT / "spark_dl_ml"
TREES = {str(f.relative_to(PACKAGE)): ast.parse(f.read_text()) for f in PACKAGE.rglob("*.py")}

# What Spark ML and Python give to subclasses and named tuples under a leading underscore.
PROTECTED = {"_copyValues", "_dummy", "_paramMap", "_defaultParamMap", "_resetUid", "_setDefault"}
PROTECTED |= {"_asdict", "_exit"}


def nodes(kind):
    return [
        (file, n) for file, tree in TREES.items() for n in ast.walk(tree) if isinstance(n, kind)
    ]


def test_every_module_has_a_docstring():
    assert [file for file, tree in TREES.items() if not ast.get_docstring(tree)] == []


def test_only_horovods_public_classes_share_a_name():
    counts = Counter(n.name for file, n in nodes(ast.ClassDef) if not file.endswith("stubs.py"))
    shared = {name for name, count in counts.items() if count > 1}
    assert shared == {"KerasEstimator", "KerasModel", "TorchEstimator", "TorchModel"}


def test_other_libraries_private_names_are_used_only_in_internals():
    def is_private(name):
        return name.startswith("_") and not name.endswith("__")

    attributes = nodes(ast.Attribute)
    ours = {node.name for _, node in nodes(ast.FunctionDef)}
    ours |= {node.id for _, node in nodes(ast.Name) if isinstance(node.ctx, ast.Store)}
    ours |= {node.attr for _, node in attributes if getattr(node.value, "id", "") == "self"}
    users = {f for f, n in attributes if is_private(n.attr) and n.attr not in ours | PROTECTED}
    for file, node in nodes(ast.ImportFrom):
        parts = [*node.module.split("."), *(each.name for each in node.names)]
        if parts[0] != "spark_dl_ml" and (any(map(is_private, parts)) or "src" in parts):
            users.add(file)
    # The one other module has all that is needed of torchmetrics.
    assert {file for file in users if not file.endswith("internals.py")} == {
        "_torch/training/metrics.py"
    }


@pytest.mark.parametrize("owner", [object(), "torch.nn", "torch.no_such_module"])
def test_a_private_name_that_has_gone_is_reported_with_the_version(owner):
    with pytest.raises(ConfigError, match="'_gone', a private name") as caught:
        private_name("torch", owner, "_gone")
    assert f"torch {import_module('torch').__version__} lacks" in str(caught.value)
