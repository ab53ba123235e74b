"""The Params of the stages that give each prediction a range."""

from typing import Any

from spark_dl_ml._errors import ConfigError
from spark_dl_ml._ml.params import converters as to
from spark_dl_ml._ml.params import stubs
from spark_dl_ml._ml.params.auto_param import AutoParam, HasParams


class QuantileParams(stubs.QuantileParams, HasParams):
    """TabularRegressor, SeriesForecaster and their Models"""

    quantileProbabilities = AutoParam(
        "The probabilities of the quantiles in quantilesCol. A Model takes any of its fit's.",
        to.list_of(to.number(0, 1)),
        [0.01, 0.05, 0.1, 0.25, 0.5, 0.75, 0.9, 0.95, 0.99],
    )
    quantilesCol = AutoParam(
        "A Vector of the row's quantiles, calibrated on the held-out rows.", to.text
    )

    def _learned_probabilities(self, network: Any) -> list[float]:
        """Return the probabilities, unless the network was not trained for them."""
        wanted = self.getQuantileProbabilities()
        learned = network.quantiles.probabilities if hasattr(network, "quantiles") else []
        if not set(wanted) <= set(learned):
            raise ConfigError(
                f"quantileProbabilities is {wanted}, but the fit learned {learned or 'none'}. Set "
                "quantileProbabilities on the estimator, and fit again."
            )
        return wanted
