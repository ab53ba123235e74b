"""The public names, their modules, arguments and defaults, which every release keeps.

`make api` writes them to `public_api.txt`, where words are only ever added. It also writes the
top-level names to `spark_dl_ml/__init__.pyi`, for editors.
"""

import inspect
import itertools
import re
from importlib import import_module
from pathlib import Path

import spark_dl_ml

PINNED = Path(__file__).with_name("public_api.txt")
STUB = Path(spark_dl_ml.__file__).with_suffix(".pyi")
PACKAGES = [
    f"spark_dl_ml{each}"
    for each in ("", ".horovod", ".horovod.lightning", ".models", ".preprocess")
]
PUBLIC = {
    f"{package}.{name}": getattr(import_module(package), name)
    for package in PACKAGES
    for name in import_module(package).__all__
}


def arguments(function):
    """A word for each: with its place, unless it goes by keyword only, and with its default."""
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = {each.KEYWORD_ONLY: "", each.VAR_POSITIONAL: "*", each.VAR_KEYWORD: "**"}
        default = "" if each.default is each.empty else f"={each.default!r}".replace(" ", "")
        yield f"{where.get(each.kind, f'{place}:')}{each.name}{default}"


def facts(thing):
    if "._" not in thing.__module__:  # Pickles have this name.
        yield f"module={thing.__module__}"
    ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("spark_dl_ml")]
    if not ours or any("__init__" in vars(cls) for cls in ours):
        yield from (f"({each})" for each in arguments(thing))
    for name in sorted({name for cls in ours for name in vars(cls) if not name.startswith("_")}):
        yield name
        member = getattr(thing, name, None)
        if inspect.isroutine(member) and member.__name__ not in ("getter", "setter"):
            yield from (f"{name}({each})" for each in arguments(member) if each != "0:self")


def describe():
    """A paragraph for each public name, with a line for each argument and member."""
    for name, thing in PUBLIC.items():
        by_member = itertools.groupby(facts(thing), lambda word: word.partition("(")[0] or word)
        yield "\n".join([name, *(f"  {' '.join(words)}" for _, words in by_member)]) + "\n"


def stub():
    """An import for each top-level name. Editors cannot follow a module's `__getattr__`."""
    source = STUB.with_suffix(".py").read_text()
    imports = re.findall(r"^from spark_dl_ml\..*", source, re.MULTILINE)
    for name in spark_dl_ml.__all__:
        if name not in vars(spark_dl_ml):
            imports.append(f"from {getattr(spark_dl_ml, name).__module__} import {name} as {name}")
    header = ["# `make api` writes this file, for editors.", "# ruff: noqa", "# fmt: off"]
    return "\n".join([*header, *sorted(imports), ""])


def test_editors_know_every_top_level_name():
    assert stub() == STUB.read_text(), "Run `make api`."


def test_the_public_api_is_as_pinned():
    assert "\n".join(describe()).splitlines() == PINNED.read_text().splitlines()


def test_other_releases_and_mlflow_find_what_they_call_by_name():
    assert list(arguments(import_module("spark_dl_ml")._load_pyfunc)) == ["0:path"]
    check_release = import_module("spark_dl_ml._cluster.versions").check_release
    assert list(arguments(check_release)) == ["0:on_driver"]


def test_every_public_class_has_an_example():
    classes = (each for each in PUBLIC.values() if isinstance(each, type))
    assert [c for c in classes if not issubclass(c, Exception) and ">>> " not in c.__doc__] == []


if __name__ == "__main__":
    PINNED.write_text("\n".join(describe()))
    STUB.write_text(stub())
