"""Installs the mock GPUs right after TensorFlow is imported. Python runs this file as it starts.

Importing TensorFlow here would be too early: a command first sets the variables that it reads.
"""

import importlib.util
import sys


class _AfterTensorFlow:
    def find_spec(self, name, path=None, target=None):
        if name != "tensorflow":
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(0, self)  # The caller may only be looking, and import it later.
        execute = spec.loader.exec_module

        def execute_and_install(module):
            execute(module)
            from tests.gpu import mock

            mock.install()

        spec.loader.exec_module = execute_and_install
        return spec


sys.meta_path.insert(0, _AfterTensorFlow())
