# `make api` writes this file, for editors.
# ruff: noqa
# fmt: off
from spark_dl_ml._errors import ConfigError as ConfigError
from spark_dl_ml._errors import DataError as DataError
from spark_dl_ml._errors import InvalidRow as InvalidRow
from spark_dl_ml._errors import TrainingError as TrainingError
from spark_dl_ml._keras.model import KerasModel as KerasModel
from spark_dl_ml._keras.stages import KerasEstimator as KerasEstimator
from spark_dl_ml._ml.doctor import doctor as doctor
from spark_dl_ml._ml.ensemble import EnsembleModel as EnsembleModel
from spark_dl_ml._ml.run import run as run
from spark_dl_ml._ml.search import HalvingSearch as HalvingSearch
from spark_dl_ml._ml.search import HalvingSearchModel as HalvingSearchModel
from spark_dl_ml._tasks.hugging_face_estimator import HuggingFaceEstimator as HuggingFaceEstimator
from spark_dl_ml._tasks.hugging_face_model import HuggingFaceModel as HuggingFaceModel
from spark_dl_ml._tasks.recommender import Recommender as Recommender
from spark_dl_ml._tasks.recommender import RecommenderModel as RecommenderModel
from spark_dl_ml._tasks.series_forecaster import SeriesForecaster as SeriesForecaster
from spark_dl_ml._tasks.series_forecaster import SeriesForecasterModel as SeriesForecasterModel
from spark_dl_ml._tasks.tabular import TabularClassifier as TabularClassifier
from spark_dl_ml._tasks.tabular import TabularClassifierModel as TabularClassifierModel
from spark_dl_ml._tasks.tabular import TabularRegressor as TabularRegressor
from spark_dl_ml._tasks.tabular import TabularRegressorModel as TabularRegressorModel
from spark_dl_ml._tasks.text_generator import TextGenerator as TextGenerator
from spark_dl_ml._torch.callback import Callback as Callback
from spark_dl_ml._torch.gathering import gather as gather
from spark_dl_ml._torch.model import TorchModel as TorchModel
from spark_dl_ml._torch.stages import LightningEstimator as LightningEstimator
from spark_dl_ml._torch.stages import TorchEstimator as TorchEstimator
from spark_dl_ml._version import __version__ as __version__
