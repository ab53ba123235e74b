import pytest

from spark_dl_ml._cluster import versions


@pytest.mark.parametrize(
    ("module", "is_ours"), [("numpy", True), ("pandas.core", True), ("numpyro", False)]
)
def test_only_a_package_that_we_need_is_said_to_be_missing(module, is_ours):
    explained = versions.explain(RuntimeError(f"ModuleNotFoundError: No module named {module!r}"))
    assert (explained is not None) == is_ours
