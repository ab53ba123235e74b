"""What a Model holds, saves and loads: its network, its Params, and what its fit found out."""

from typing import TYPE_CHECKING, Any, ClassVar

from pyspark.ml.param import Param
from typing_extensions import Self

from spark_dl_ml._data import encode_table
from spark_dl_ml._data.encode_table import ENCODING_FILE, EncodeTable
from spark_dl_ml._errors import ConfigError, warn
from spark_dl_ml._ml.mlflow_runs import LoggedFit
from spark_dl_ml._ml.params.auto_param import HasParams
from spark_dl_ml._ml.params.converters import is_json
from spark_dl_ml._ml.params.groups import ModelParams
from spark_dl_ml._ml.persistence import Persistent, SavedStage, StageReader
from spark_dl_ml._network import ignored
from spark_dl_ml._network.builder import build_network, check_model
from spark_dl_ml._network.framework import OwnCode, PackedNetwork, load_framework
from spark_dl_ml._network.heads import Head
from spark_dl_ml._network.pickling import (
    CODE_FILE,
    PREDICT_STEP_FILE,
    PREPROCESS_FILE,
    Pickler,
    Unpickler,
)


class ModelState(ModelParams, Persistent):
    _framework: ClassVar[str]
    _runs_own_code = True  # Horovod's models call forward alone.

    history: list[dict[str, Any]]
    """For each epoch: `epoch`, `loss`, the metrics, their `val_` twins, `rows` and timings."""

    def __init__(self) -> None:
        super().__init__()
        self._packed: PackedNetwork | None = None
        # The rest stays empty for a network that was trained elsewhere.
        self.history = []
        self._heads: tuple[Head, ...] = ()
        self._fields: list[dict[str, Any]] = []  # The feature columns' types.
        self._inputs: list[dict[str, Any]] = []  # The network's inputs.
        self._label_keys: list[str] = []  # The labels that `preprocess` takes or makes.
        self._fitted_with: dict[str, Any] = {}  # The estimator's Params, which can only be read.
        self._logged = LoggedFit()
        self._keeps_order = False  # An earlier release trained by position, whatever the names.

    def getModel(self) -> Any:
        """Return a copy of the network, on the CPU."""
        return load_framework(self._framework).unpack(self._network.files)[0]

    def getOrDefault(self, param: Any) -> Any:
        """Return a Param's value, or that of one of the estimator's."""
        name = getattr(param, "name", param)
        return self._fitted_with[name] if name in self._fitted_with else super().getOrDefault(param)

    def extractParamMap(self, extra: dict[Param, Any] | None = None) -> dict[Param, Any]:
        """Return all Params with their values, and the estimator's too."""
        fitted = {Param[Any](self, name, "As in fit."): v for name, v in self._fitted_with.items()}
        return fitted | super().extractParamMap(extra)

    def _note_fit(self, estimator: HasParams) -> None:
        self._fitted_with = {
            name: value
            for name, value in estimator._shown_values().items()
            if is_json(value) and not self.hasParam(name)
        }

    if not TYPE_CHECKING:  # Or a type checker would accept any name.

        def __getattr__(self, getter: str) -> Any:
            """Offer the estimator's getters, such as `getLearningRate`, as MLlib's Models do."""
            name = getter[3:4].lower() + getter[4:]
            if getter.startswith("get") and name in vars(self).get("_fitted_with", ()):
                return lambda: self._fitted_with[name]
            return object.__getattribute__(self, getter)

    @classmethod
    def load(
        cls, path: Any, model: Any = None, preprocess: Any = None, predictStep: Any = None
    ) -> Self:
        """Load a saved model. This runs the code in it, so load only what you trust.

        Given `model`, the saved weights go into a copy of that network, and the saved network's
        code is not run. `preprocess` and `predictStep` likewise replace the saved ones. These open
        a model which another version of Python saved.
        """
        reader = StageReader(cls, model=model, preprocess=preprocess, predictStep=predictStep)
        return reader.load(path)

    @property
    def _network(self) -> PackedNetwork:
        if self._packed is None:
            raise ConfigError(f"{type(self).__name__} has no network. Pass one as model, or fit.")
        return self._packed

    @property
    def _own_code(self) -> OwnCode:
        """Its own `predict_step` runs only for raw output, as it may not return scores."""
        if self.getPredictStep() is not None or not self._runs_own_code:
            return "none"
        tasks = {head.task for head in self._heads} or {self.getTask()}
        # Before format 3, which brought the fit's Params, a fit took the heads from forward.
        is_raw = tasks <= {"raw", "auto"} and bool(self._fitted_with or not self._heads)
        return "all" if is_raw and not self.getOutputLayer() else "hooks"

    def _take(self, model: Any) -> None:
        """Hold a copy of a network that the user has built."""
        framework = load_framework(self._framework)
        if not framework.is_network(network := framework.adopt(model)):
            raise ConfigError(f"model must be a built {framework.name} network, not {network!r}.")
        unused = framework.unused_methods(network)
        for warning in ignored.unused_method_warnings(network, unused, trains=False):
            warn(warning, stacklevel=3)
        batch_size = self.getInferenceBatchSize() or framework.declared_rows(network)
        self._set(inferenceBatchSize=batch_size)
        files = framework.pack(network, {})
        self._packed = PackedNetwork(framework.name, files, framework.float_type(network))

    def _contents(self) -> SavedStage:
        params, files = self._values_to_save(), dict(self._network.files)
        if isinstance(preprocess := params.pop("preprocess", None), EncodeTable):
            files[ENCODING_FILE] = encode_table.to_json(preprocess)
        elif preprocess is not None:
            files[PREPROCESS_FILE] = Pickler.dumps(preprocess, "preprocess")
        if (step := params.pop("predictStep", None)) is not None:
            pickler = load_framework(self._framework).pickler
            files[PREDICT_STEP_FILE] = pickler.dumps(step, "predictStep")
        facts = {
            "floatType": self._network.float_type,
            "heads": [head.to_json() for head in self._heads],
            "history": self.history,
            "fields": self._fields,
            "inputs": self._inputs,
            "labelKeys": self._label_keys,
            "keepsOrder": self._keeps_order,
            "fittedWith": self._fitted_with,
        }
        return SavedStage(params=params, files=files, facts=facts)

    def _restore(self, contents: SavedStage, model: Any = None, **functions: Any) -> None:
        """Restore what was saved, except where `load` was given a `model` or `functions`."""
        facts, files = contents.facts, dict(contents.files)
        self.history = facts["history"]
        self._heads = tuple(map(Head.from_json, facts["heads"]))
        self._fields = facts.get("fields", [])
        self._inputs = facts.get("inputs", [])
        self._label_keys = facts.get("labelKeys", [])
        self._keeps_order = facts.get("keepsOrder", bool(self.history))
        self._fitted_with = facts.get("fittedWith", {})

        framework, load = load_framework(self._framework), f"{type(self).__name__}.load"
        if (encoding := files.pop(ENCODING_FILE, None)) and functions.get("preprocess") is None:
            functions["preprocess"] = encode_table.from_json(bytes(encoding))
        for name, file, unpickler in (
            ("preprocess", PREPROCESS_FILE, Unpickler),
            ("predictStep", PREDICT_STEP_FILE, framework.unpickler),
        ):
            function, saved = functions.get(name), files.pop(file, None)
            if function is None and saved:
                contents.check_python(file, f"Pass it: {load}(path, {name}=function).")
                function = unpickler.loads(saved)
            self._set(**{name: function})

        if model is None:
            remedy = f"Build the network, and pass it: {load}(path, model=net)."
            contents.check_python(CODE_FILE, remedy)
            self._packed = PackedNetwork(framework.name, files, facts["floatType"])
        else:
            check_model(framework, model := framework.adopt(model), {})
            network = build_network(framework, model, {}, seed=0)
            framework.restore(network, files)
            self._take(network)
