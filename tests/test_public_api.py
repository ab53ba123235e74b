"""The public names, their modules, arguments and defaults, which every release keeps.

`python -m tests.test_public_api` prints them for `public_api.txt`, where words are only ever added.
"""

import inspect
import textwrap
from importlib import import_module
from pathlib import Path

PACKAGES = [f"spark_dl_ml{each}" for each in ("", ".horovod", ".models", ".preprocess")]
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
    yield f"module={thing.__module__}"
    ours = [c for c in getattr(thing, "__mro__", ()) if c.__module__.startswith("spark_dl_ml")]
    if not ours or any("__init__" in vars(cls) for cls in ours):
        yield from (f"({each})" for each in arguments(thing))
    for name in sorted({name for cls in ours for name in vars(cls) if not name.startswith("_")}):
        yield name
        member = getattr(thing, name, None)
        if inspect.isroutine(member) and member.__name__ not in ("getter", "setter"):
            yield from (f"{name}({each})" for each in arguments(member) if each != "0:self")


def test_the_public_api_is_as_pinned():
    paragraphs = Path(__file__).with_name("public_api.txt").read_text().split("\n\n")
    pinned = {name: set(words) for name, *words in map(str.split, filter(None, paragraphs))}
    assert {name: set(facts(thing)) for name, thing in PUBLIC.items()} == pinned


def test_other_releases_and_mlflow_find_what_they_call_by_name():
    assert list(arguments(import_module("spark_dl_ml")._load_pyfunc)) == ["0:path"]
    check_release = import_module("spark_dl_ml._cluster.versions").check_release
    assert list(arguments(check_release)) == ["0:on_driver"]


def test_every_public_class_has_an_example():
    classes = (each for each in PUBLIC.values() if isinstance(each, type))
    assert [c for c in classes if not issubclass(c, Exception) and ">>> " not in c.__doc__] == []


if __name__ == "__main__":
    for name, thing in PUBLIC.items():
        print(name, textwrap.fill(" ".join(facts(thing)), 100), sep="\n", end="\n\n")
