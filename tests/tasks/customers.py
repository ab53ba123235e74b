"""A raw table in which each of a few columns alone decides the label of some rows."""

from datetime import date, timedelta

import numpy as np

QUICK = {"epochs": 2, "batchSize": 64, "verbose": 0, "device": "cpu"}
ENOUGH = QUICK | {"epochs": 12}


def customers(rows=400, seed=0):
    random = np.random.default_rng(seed)
    plan = random.choice(["basic", "plus", None], rows).tolist()
    spend = [None if x < 10 else x for x in (random.random(rows) * 100).tolist()]
    leaves = [p is None or s is None or s > 80 for p, s in zip(plan, spend, strict=True)]
    return {
        "plan": plan,
        "spend": spend,
        "joined": [date(2024, 1, 1) + timedelta(int(n)) for n in random.integers(3, size=rows)],
        "label": ["yes" if each else "no" for each in leaves],
    }
