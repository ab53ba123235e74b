"""The class of each row, for `classWeight`."""

from collections import Counter

import numpy as np

from spark_dl_ml._errors import DataError


def classes_of(label: np.ndarray) -> np.ndarray:
    """Return each row's class, from indices or from one-hot rows."""
    flat = label.reshape(len(label), -1)
    is_one_hot = flat.shape[1] > 1 and np.isin(flat, (0, 1)).all() and (flat.sum(1) == 1).all()
    if is_one_hot:
        return flat.argmax(1)
    if flat.shape[1] > 1 or (flat != np.floor(flat)).any():
        raise DataError(
            "classWeight needs one class for each row, as a whole number or a one-hot Vector, but "
            "the label has other values. Use weightCol, or weigh them in the loss."
        )
    return flat[:, 0].astype(np.int64)


def count_by_class(label: np.ndarray) -> Counter[int]:
    """Count the rows of each class. A negative label is one that the loss ignores."""
    classes, counts = np.unique(classes_of(label), return_counts=True)
    return Counter({c: n for c, n in zip(classes.tolist(), counts.tolist(), strict=True) if c >= 0})


def weigh_by_class(label: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Look up each row's weight. A class that `weights` lacks has 1."""
    classes = classes_of(label)
    is_known = (classes >= 0) & (classes < len(weights))
    return np.where(is_known, weights[classes * is_known], 1).astype(weights.dtype)
