"""At INFO, a user sees each phase, its time, and each decision."""

import logging
import re

import pytest

from spark_dl_ml._ml.fit.fit import advice_on_workers

pytestmark = pytest.mark.one_framework


def test_a_fit_logs_its_phases_and_decisions(df, estimator, caplog, tmp_path):
    net = estimator(checkpointPath=tmp_path, earlyStoppingPatience=9, earlyStoppingMetric="loss")
    net.fit(df)
    assert not [each for each in caplog.records if each.name == "spark_dl_ml"]
    with caplog.at_level(logging.INFO, "spark_dl_ml"):
        net.setEpochs(2).fit(df).transform(df)
    said = "\n".join(each.message for each in caplog.records if each.name == "spark_dl_ml")
    assert re.findall(r"(\w+): took [\d.]+ s", said) == ["check", "stage", "launch", "collect"]
    for words in (
        "60 rows train, 0 validate",
        "pass through file://",
        "gets column 'features' as float32 [4]",
        "gives logits, for classification on label 'label' as int64",
        "wants loss low",
        "resumes after 1 epochs",
        "Rank 0 trains on the CPU",
        "those of epoch 2 of 2",
        "'prediction': 'classification'",
    ):
        assert words in said


@pytest.mark.parametrize(
    ("workers", "talk", "advises"), [(2, 5, True), (2, 3, False), (8, 5, False)]
)
def test_fewer_workers_are_advised_where_they_mostly_talk(workers, talk, advises):
    history = [
        {"seconds": 99, "communication_seconds": 0},
        {"seconds": 10, "communication_seconds": talk},
    ]
    assert ("Lower numWorkers" in str(advice_on_workers(history, workers))) == advises
