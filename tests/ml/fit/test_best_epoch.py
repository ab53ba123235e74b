import math

import pytest

from spark_dl_ml import TrainingError


@pytest.mark.one_framework
def test_a_fit_fails_if_no_epoch_has_a_score_to_stop_by(rows, estimator):
    class Undefined(pytest.importorskip("torchmetrics").Metric):
        def update(self, output, label):
            self.value = output.sum() * math.nan

        def compute(self):
            return self.value

    net = estimator(metrics=[Undefined()], earlyStoppingMetric="undefined", greaterIsBetter=True)
    with pytest.raises(TrainingError, match="'undefined' was NaN or infinite in every epoch"):
        net.setParams(earlyStoppingPatience=1, epochs=3).fit(rows)
