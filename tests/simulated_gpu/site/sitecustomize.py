"""Python runs this as it starts. It simulates CUDA as soon as torch has been imported."""

import gc
import sys
from importlib.machinery import PathFinder


class AfterTorch:
    @staticmethod
    def find_spec(name, path=None, target=None):
        if name != "torch" or not (spec := PathFinder.find_spec(name, path)):
            return None
        execute = spec.loader.exec_module

        def execute_and_simulate(module):
            execute(module)
            from tests.simulated_gpu import runtime

            runtime.install()

        spec.loader.exec_module = execute_and_simulate
        return spec


gc.set_threshold(50_000)  # Many processes start here, and this shortens their imports.
sys.meta_path.insert(0, AfterTorch)
sys.modules["tensorflow"] = None  # It is not simulated, so it counts as not installed.
