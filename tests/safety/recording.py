"""A pytest plugin that saves the small models that tests execute, with their inputs, as a seed corpus for `fuzzing`.

python -m pytest -p tests.safety.recording --record DIRECTORY tests/frontends/onnx tests/frontends/tflite
"""

import zlib
from pathlib import Path

import numpy as np

from nnrt import Runtime

_MAX_BYTES = 20_000


def pytest_addoption(parser):
    parser.addoption("--record", type=Path, required=True, help="the output directory")


def pytest_configure(config):
    output_directory, execute = config.getoption("record"), Runtime.execute
    output_directory.mkdir(parents=True, exist_ok=True)

    def execute_and_record(self, inputs, **options):
        outputs = execute(self, inputs, **options)
        model, arrays = self._variants.model, self._gather_inputs(inputs)[: len(self.inputs)]
        data = model.source and np.frombuffer(model.source.data, np.uint8)
        if model.source and all(x is not None and x.nbytes < _MAX_BYTES for x in (data, *arrays)):
            kinds = sorted({operation.kind for operation in model.main.walk_operations()})
            # One directory per set of operation kinds, so that kinds with many tests are not sampled more often.
            family = output_directory / f"{model.format}-{zlib.crc32(str(kinds).encode()):08x}"
            family.mkdir(exist_ok=True)
            np.savez(family / f"{zlib.crc32(data):08x}", data, *arrays)
        return outputs

    Runtime.execute = execute_and_record
