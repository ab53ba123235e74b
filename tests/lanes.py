"""Tells from a test file's text whether `pytest -m ...` can select any of its tests.

A lane then need not import the other files, nor the frameworks that they import.
"""

import ast
import re
from functools import cache
from itertools import product

# Beside its own name, the fixtures and markers through which a test gets a marker.
SOURCES = {
    "spark": {"df"},
    "keras": {"kit", "estimator"},
    "slow": {"slow_on_keras", "spark35_only", "either_udf"},
    "spark35_only": {"either_udf"},
}


def may_select(expression, file):
    if not re.fullmatch(r"[\w ()]+", expression):
        return True
    markers = set(re.findall(r"\w+", expression)) - {"and", "or", "not"}
    choices = product(*(possibilities(marker, file) for marker in markers))
    return any(eval(expression, dict(zip(markers, each, strict=True))) for each in choices)


def possibilities(marker, file):
    """{True} if all tests in the file have the marker, {False} if none has, or else both."""
    anywhere, for_all = _words(file)
    if marker in for_all:
        return {True}
    return {False, bool(anywhere & {marker, *SOURCES.get(marker, ())})}


@cache
def _words(file):
    """All that could name a marker or a fixture, and the markers in `pytestmark`."""
    tree = ast.parse(file.read_text())
    fields = {ast.arg: "arg", ast.Attribute: "attr", ast.Constant: "value"}
    anywhere = {getattr(n, fields[type(n)]) for n in ast.walk(tree) if type(n) in fields}
    assigned = (ast.unparse(each) for each in tree.body if isinstance(each, ast.Assign))
    shared = "".join(each for each in assigned if each.startswith("pytestmark ="))
    return anywhere, set(re.findall(r"pytest\.mark\.(\w+)", shared))
