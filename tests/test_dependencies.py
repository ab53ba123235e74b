"""The floors in the source are those that install."""

import configparser
import re
import warnings

import pandas as pd
import pytest
from packaging.requirements import Requirement
from pyspark.sql.pandas.utils import require_minimum_pandas_version

import spark_dl_ml
from spark_dl_ml import ConfigError, _dependencies
from tests.pages import ROOT


def test_the_floors_are_those_of_the_requirements():
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    bare = setup["options"]["install_requires"]
    extras = [text for name, text in setup["options.extras_require"].items() if name != "petastorm"]
    required = set(re.findall(r"^([\w-]+)>=([\d.]+)", "\n".join([bare, *extras]), re.MULTILINE))
    assert {each for each in required if each[0] in _dependencies.FLOORS} == {
        *_dependencies.FLOORS.items()
    }
    assert "pyspark" not in bare


@pytest.mark.parametrize("extra", ["torch", "keras", "connect", "petastorm"])
def test_an_extra_with_pyspark_brings_a_pandas_that_pyspark_does_not_warn_of(extra, monkeypatch):
    (setup := configparser.ConfigParser()).read(ROOT / "setup.cfg")
    lines = f"{setup['options']['install_requires']}\n{setup['options.extras_require'][extra]}"
    wanted = [Requirement(line) for line in lines.splitlines() if line.startswith("pandas")]
    allowed = [v for v in ("2.3.3", "3.0.0") if all(v in each.specifier for each in wanted)]
    monkeypatch.setattr(pd, "__version__", allowed[-1])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        require_minimum_pandas_version()  # `mapInArrow` calls it on the driver.


def test_all_that_are_too_old_are_named_at_once():
    found = {"torch": "2.3.1+cpu", "keras": "3.10.0", "pyarrow": "14.0.0", "mlflow": None}
    with pytest.raises(ConfigError, match="torch 2.3.1.cpu and pyarrow 14.0.0.*'torch>=2.6' 'pya"):
        _dependencies.check_floors(found)
    _dependencies.check_floors({"torch": "2.6.0a0+git1", "pyspark": "3.5.0.dev0", "other": "0.1"})


def test_naming_a_stage_checks_them(monkeypatch):
    monkeypatch.setattr(pd, "__version__", "1.3.5")
    with pytest.raises(ConfigError, match="has pandas 1.3.5"):
        assert spark_dl_ml.TorchEstimator
