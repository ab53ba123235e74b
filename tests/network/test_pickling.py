import inspect
import pickle
import re

import pytest

from spark_dl_ml import preprocess
from spark_dl_ml._network.pickling import Pickler, Unpickler

METHODS = [
    (helper, name)
    for helper in (getattr(preprocess, each) for each in preprocess.__all__)
    for name, member in vars(helper).items()
    if inspect.isfunction(member) and not name.startswith("_")
]


def test_a_helpers_method_is_pickled_without_a_private_name():
    assert (preprocess.Tokenize, "tagWords") in METHODS
    for helper, name in METHODS:
        content = Pickler.dumps(getattr(object.__new__(helper), name), "predictStep")
        assert not re.search(rb"spark_dl_ml[\w.]*\._", content), (helper, name)
        assert Unpickler.loads(content).__func__ is getattr(helper, name)


def test_a_method_that_a_subclass_has_replaced_is_still_that_of_the_base():
    class Own(preprocess.PadSequences):
        def __call__(self, columns):
            return None

    base = super(Own, Own()).__call__
    assert Unpickler.loads(Pickler.dumps(base, "preprocess"))([[1], [1, 2]])[0].shape == (2, 2)


@pytest.mark.parametrize("name", ["tagWords", "generate"])
def test_the_methods_that_format_version_2_names_are_found(name):
    content = b"\x80\x04cspark_dl_ml.preprocess._text\nTokenize." + name.encode() + b"\n."
    assert pickle.loads(content) is getattr(preprocess.Tokenize, name)
