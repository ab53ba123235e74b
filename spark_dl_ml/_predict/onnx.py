"""Checks an exported network, and scores with a quantized one, through onnxruntime."""

import tempfile
from collections.abc import Callable
from typing import Any

import numpy as np

from spark_dl_ml._data.columns import Inputs, map_inputs
from spark_dl_ml._dependencies import require
from spark_dl_ml._errors import ConfigError
from spark_dl_ml._log import muted_logging

_MOST_SESSIONS = 4


def require_onnx(feature: str) -> None:
    for package in ("onnx", "onnxruntime"):
        require(package, feature)


def check_export(path: str, inputs: Inputs, expected: dict[str, np.ndarray]) -> None:
    found = _Session(path, threads=0)(inputs)
    for name, ours in expected.items():
        theirs, tolerance = found[name], 1e-3 * max(1.0, float(np.abs(ours).max()))
        if theirs.shape != ours.shape or not np.allclose(theirs, ours, rtol=0, atol=tolerance):
            raise ConfigError(
                f"Exported to ONNX, the network gives other values for its output {name!r}, so "
                "nothing was written. It must not be random, or keep state in Python."
            )


class Int8Predictor:
    """A predictor with 8-bit matrix products. The first batch is the example for the export."""

    def __init__(self, export: Callable[[Inputs, str], None], threads: int) -> None:
        self._export, self._threads = export, threads
        self._sessions: list[_Session] = []

    def __call__(self, inputs: Inputs) -> dict[str, np.ndarray]:
        # An export may fix an axis, as it does one that has length 1 in the example.
        for example in (_at_least_two_rows(inputs), inputs):
            if session := next((each for each in self._sessions if each.takes(inputs)), None):
                return session(inputs)
            self._sessions = [self._quantize(example), *self._sessions][:_MOST_SESSIONS]
        return self._sessions[0](inputs)

    def _quantize(self, example: Inputs) -> "_Session":
        require_onnx("precision 'int8'")
        from spark_dl_ml._predict.quantizing import quantize

        with tempfile.TemporaryDirectory() as folder, muted_logging():
            self._export(example, f"{folder}/float.onnx")
            quantize(f"{folder}/float.onnx", f"{folder}/int8.onnx")
            return _Session(f"{folder}/int8.onnx", self._threads)


def _at_least_two_rows(inputs: Inputs) -> Inputs:
    return map_inputs(lambda rows: np.resize(rows, (max(2, len(rows)), *rows.shape[1:])), inputs)


class _Session:
    def __init__(self, path: str, threads: int) -> None:
        import onnxruntime

        onnxruntime.disable_telemetry_events()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = threads, 3
        self._session: Any = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])

    def takes(self, inputs: Inputs) -> bool:
        return all(
            not isinstance(wanted, int) or wanted == size
            for declared, array in self._pairs(inputs)
            for wanted, size in zip(declared.shape, array.shape, strict=True)
        )

    def __call__(self, inputs: Inputs) -> dict[str, np.ndarray]:
        given = {declared.name: array for declared, array in self._pairs(inputs)}
        names = [each.name.removeprefix("output_") for each in self._session.get_outputs()]
        return dict(zip(names, self._session.run(None, given), strict=True))

    def _pairs(self, inputs: Inputs) -> list[tuple[Any, np.ndarray]]:
        declared = self._session.get_inputs()
        if isinstance(inputs, dict):
            return [(each, inputs[each.name]) for each in declared]
        return list(zip(declared, inputs, strict=True))
