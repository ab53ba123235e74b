"""Writes the files that follow from the Params' declarations. `--check` names the stale ones."""

import inspect
import re
import sys
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

from pyspark.ml import Estimator, Transformer

from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams
from spark_dl_ml._ml.params.converters import types_of

ROOT = Path(__file__).parent.parent
GENERATED = "`make params` writes this file from the Params' declarations. Do not edit it."

INTRODUCTION = """\
# Params

Each is a constructor keyword, and has `getX` and `setX`. `None` puts a Param back to its default.
`TorchModel` and `KerasModel` have those marked ✓. `make params` writes this page from the code.
"""


def public_stages(package: str) -> list[type[HasParams]]:
    module = import_module(package)
    members = (getattr(module, name) for name in module.__all__)
    return [each for each in members if isinstance(each, type) and issubclass(each, HasParams)]


def lineage(stages: list[type[HasParams]]) -> list[type[HasParams]]:
    """List the stages and the classes that they get Params from, bases first."""
    bases = (base for stage in stages for base in reversed(stage.__mro__))
    return [each for each in dict.fromkeys(bases) if issubclass(each, HasParams)]


def own_params(cls: type) -> list[AutoParam]:
    return [each for each in vars(cls).values() if isinstance(each, AutoParam)]


def stub_name(cls: type) -> str | None:
    return next((b.__name__ for b in cls.__bases__ if b.__module__ == stubs.__name__), None)


def source_of(annotation: Any, optional: bool = False) -> str:
    """Write a type out, in the same way under every version of Python."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if optional and annotation is not Any:
        return f"{source_of(annotation)} | None"
    if origin in (Union, UnionType):
        return " | ".join(map(source_of, arguments))
    if origin and origin is not Literal:
        return f"{source_of(origin)}[{', '.join(map(source_of, arguments))}]"
    if isinstance(annotation, list):  # A Callable's arguments.
        return f"[{', '.join(map(source_of, annotation))}]"
    return {NoneType: "None", ...: "..."}.get(annotation) or inspect.formatannotation(annotation)


def accepted_type(param: AutoParam) -> str:
    """Write the type that sets a Param. None puts it back to its default."""
    return source_of(types_of(param.convert)[0], optional=True)


def with_imports(docstring: str, code: str) -> str:
    """Put the imports that `code` needs before it, and shorten its dotted names."""
    usual = dict.fromkeys(("Any", "Literal", "TypedDict"), "typing")
    usual |= {"Self": "typing_extensions", "dataclass": "dataclasses", "field": "dataclasses"}
    dotted = r"(?<![\w'])([a-z_][\w.]*)\.([A-Z]\w*)"
    modules = {name: module for name, module in usual.items() if re.search(rf"\b{name}\b", code)}
    modules |= {name: module for module, name in re.findall(dotted, code)}
    imports = sorted(f"from {module} import {name}" for name, module in modules.items())
    head = [f'"""{docstring}\n\n{GENERATED}\n"""', "\n".join(imports), re.sub(dotted, r"\2", code)]
    return "\n\n".join(filter(None, head)).rstrip() + "\n"


def signature(method: str, keywords: list[str], returns: str) -> str:
    """Write each keyword out, since not every editor completes those of a `TypedDict`."""
    arguments = ["self", "*", *keywords] if keywords else ["self"]
    lines = "".join(f"        {each},\n" for each in arguments)
    return f"    def {method}(\n{lines}    ) -> {returns}: ..."


def accessor_lines(cls: type[HasParams]) -> Iterator[str]:
    """Describe the getters and setters that no base's stub has."""
    inherited = {
        (param.name, param.convert)
        for parent in filter(stub_name, cls.__mro__[1:])
        for param in parent._declared_params().values()
    }
    for param in cls._declared_params().values():
        if (param.name, param.convert) in inherited:
            continue
        getter, setter = param.accessors()
        # A class may write an accessor out, which then has its own annotations.
        if getattr(cls, getter).__name__ == "getter":
            yield f"    def {getter}(self) -> {source_of(types_of(param.convert)[1])}: ..."
        if getattr(cls, setter).__name__ == "setter":
            yield f"    def {setter}(self, value: {accepted_type(param)}) -> Self: ..."


def stub_lines(cls: type[HasParams]) -> Iterator[str]:
    name, params = stub_name(cls), cls._declared_params().values()
    if not issubclass(cls, Estimator | Transformer):
        yield from (f"class {name}:", *([*accessor_lines(cls)] or ["    pass"]), "")
        return
    if others := [f"{each}: Any = None" for each in cls._other_keywords()]:
        # With this, a stage that has its own `__init__` annotates `**params`.
        yield f"class {name}Keywords(TypedDict, total=False):"
        yield from (*(f"    {each.name}: {accepted_type(each)}" for each in params), "")
    keywords = [f"{each.name}: {accepted_type(each)} = {each.default!r}" for each in params]
    # The base makes mypy take `setParams` for an override, and not for a clash.
    yield f"class {name}({source_of(HasParams)}):"
    yield signature("__init__", others + keywords, "None")
    if cls.setParams is HasParams.setParams:
        keywords = [f"{each.name}: {accepted_type(each)} = ..." for each in params]
        yield signature("setParams", keywords, "Self")
    yield from (*accessor_lines(cls), "")


def stub_files(classes: list[type[HasParams]]) -> tuple[str, str]:
    """Return what editors read, and the empty classes that stand for it at run time."""
    typed = "\n".join(line for cls in filter(stub_name, classes) for line in stub_lines(cls))
    empty = "\n".join(f"class {name}: ..." for name in re.findall(r"^class (\w+)", typed, re.M))
    docstring = "The Params' keywords and accessors, for editors and type checkers."
    return (
        f"# mypy: disable-error-code=override\n{with_imports(docstring, typed)}",
        with_imports("Empty base classes, whose methods editors read from `stubs.pyi`.", empty),
    )


def config_fields(classes: list[type[HasParams]]) -> str:
    fields: dict[str, dict[str, str]] = {"parallelism": {}, "": {}}
    for param in (each for cls in classes for each in own_params(cls) if each.config):
        part, _, name = param.config.rpartition(".")
        kind = source_of(types_of(param.convert)[1], optional=param.default is None)
        default = repr(param.default)
        if isinstance(param.default, list | dict):
            default = f"field(default_factory=lambda: {default})"
        fields[part].setdefault(name, f"    {name}: {kind} = {default}  # {param.name}")
    code = "\n\n\n".join(
        "\n".join(["@dataclass(frozen=True, kw_only=True)", f"class {name}:", *lines.values()])
        for name, lines in zip(("ParallelismFields", "ParamFields"), fields.values(), strict=True)
    )
    return with_imports("The fields of `TrainConfig` and `Parallelism` that hold Params.", code)


def reference(stages: list[type[HasParams]]) -> str:
    """Give each Param a row where it is first declared. A class that borrows it only names it."""
    groups = import_module("spark_dl_ml._ml.params.groups")
    sections, titles, defaults = [], {}, {}
    for cls in filter(own_params, lineage([groups.EstimatorParams, groups.StepParams, *stages])):
        rows, borrowed = [], []
        for param in own_params(cls):
            default = "" if param.default is None else f"`{param.default!r}`"
            if (key := (param.name, param.doc)) in defaults:
                other = "" if default == defaults[key] else f" (default {default or 'unset'})"
                borrowed.append(f"`{param.name}`{other}")
            else:
                defaults[key], mark = default, "✓" * issubclass(groups.ModelParams, cls)
                rows.append(f"| `{param.name}` | {default} | {mark} | {param.doc} |")
        is_named = cls in stages or not cls.__doc__
        titles[cls] = cls.__name__ if is_named else cls.__doc__.splitlines()[0]
        sections.append(f"## {titles[cls]}\n")
        if rows:
            sections += ["| Param | Default | Model | Meaning |", "|---|---|---|---|", *rows, ""]
        if borrowed:
            sections.append(f"As above: {', '.join(borrowed)}.\n")
    overview = ["## Which stage has which\n", "| Stage | Sections |", "|---|---|"]
    for stage in stages:
        if has := [title for cls, title in titles.items() if issubclass(stage, cls)]:
            overview.append(f"| `{stage.__name__}` | {' · '.join(has)} |")
    return "\n".join([INTRODUCTION, *sections, *overview, ""])


def add_new_stubs() -> None:
    """Make the stubs that the source names and that are yet to be written, so that it imports."""
    source = "".join(each.read_text("utf-8") for each in (ROOT / "spark_dl_ml").rglob("*.py"))
    for name in set(re.findall(r"\bstubs\.([A-Z]\w*)", source)) - vars(stubs).keys():
        setattr(stubs, name, type(name, (), {"__module__": stubs.__name__}))


def generate() -> dict[str, str]:
    add_new_stubs()
    ours = public_stages("spark_dl_ml")
    by_name = {each.__name__: each for each in ours}
    first = ("TorchEstimator", "KerasEstimator", "LightningEstimator", "TorchModel")
    ours = [*map(by_name.pop, first), *by_name.values()]
    horovods = public_stages("spark_dl_ml.horovod") + public_stages("spark_dl_ml.horovod.lightning")
    typed, empty = stub_files(lineage(ours + horovods))
    return {
        "spark_dl_ml/_ml/params/stubs.pyi": typed,
        "spark_dl_ml/_ml/params/stubs.py": empty,
        "spark_dl_ml/_train/param_fields.py": config_fields(lineage(ours)),
        "docs/reference/params.md": reference(ours),
    }


if __name__ == "__main__":
    for path, text in generate().items():
        if "--check" not in sys.argv:
            (ROOT / path).write_text(text, encoding="utf-8")
        elif (ROOT / path).read_text(encoding="utf-8") != text:
            print(path)
