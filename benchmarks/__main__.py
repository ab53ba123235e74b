"""Runs the named benchmarks, or the usual ones, each in a process of its own."""

import subprocess
import sys

USUAL = [
    "torch_speed",
    "keras_speed",
    "fashion_mnist",
    "streaming",
    "more_rows",
    "growth",
    "first_fit",
    "small_fit",
    "texts",
    "images",
    "by_name",
    "fine_tuning",
    "generation",
    "feeding",
    "planning",
    "scaling",
    "tuning",
    "checkpoints",
    "sharding",
    "int8",
    "tables",
    "table_outputs",
    "recommending",
    "forecasting",
    "gpu",
]

for name in sys.argv[1:] or USUAL:
    print(f"\n== {name}", flush=True)
    subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=True)
