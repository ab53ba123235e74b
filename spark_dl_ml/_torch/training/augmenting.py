"""Calls `augment` with tensors."""

from typing import Any

import numpy as np
import torch

from spark_dl_ml._data.columns import Inputs, map_inputs
from spark_dl_ml._torch.forward import Forward
from spark_dl_ml._train.augmenting import augmented


@torch.no_grad()
def augment(function: Any, forward: Forward, inputs: Inputs) -> Inputs:
    def cast(new: Any, old: torch.Tensor) -> torch.Tensor:
        new = torch.as_tensor(np.ascontiguousarray(new) if isinstance(new, np.ndarray) else new)
        keeps_kind = new.is_floating_point() == old.is_floating_point()
        return new.to(old.device, old.dtype if keeps_kind else None)

    return augmented(function, map_inputs(forward.tensor, inputs), cast)
