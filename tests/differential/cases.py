"""One case: the graph and the settings that a family and a seed select, and its comparison with the reference."""

import traceback
from unittest import mock

import numpy as np

import nnrt
from nnrt import kernels, passes
from nnrt.devices.cpu.matmul import sparse_input, strassen, winograd_inner_product
from nnrt.target.thresholds import Thresholds, override_thresholds
from tests.differential import convolutional, general, looping, quantized, transformer
from tests.differential.oracle import compare_results
from tests.support import allow_oversubscription, skip_passes

FAMILIES = {module.FAMILY.name: module.FAMILY for module in (convolutional, transformer, quantized, looping, general)}
ONNX_FAMILY = "onnx"
# In these, a NaN in the reference reaches every result that depends on it.
_CONTINUOUS_FAMILIES = ("convolutional", "transformer", "looping")


def run_case(name, seed, log=lambda text: None, devices=None):
    """Raise an exception unless the graph gives the reference's results. A symbolic plan runs at three sizes."""
    if name == ONNX_FAMILY:
        from tests.differential.onnx_networks import compare_network  # Only this family needs ONNX Runtime.

        return compare_network(seed, log)
    generator = FAMILIES[name].generate(seed)
    model, settings = generator.build_model(), generator.settings
    log("\n".join([str(settings), *generator.block_names, *map(str, model.main.walk_operations())]))
    with (
        allow_oversubscription(),
        override_thresholds(Thresholds().scale(settings.threshold_factor), int(settings.threshold_factor < 1)),
        mock.patch.object(winograd_inner_product, "HAS_SPARE_ADDERS", settings.uses_winograd_inner_product),
        mock.patch.object(sparse_input, "IS_TUNED_FOR_TARGET", True),
        mock.patch.object(strassen, "IS_TUNED_FOR_TARGET", True),
        mock.patch.object(strassen, "USES_INNER_PRODUCT", seed % 4 > 0),
        skip_passes(*passes.settings.skipped, *["all"] * settings.skips_optional_passes),
    ):
        runtime = nnrt.Runtime(model, threads=settings.threads, devices=devices)
        runtime.prepare(freeze=True)
        log(runtime.plan())
        for _ in range(3 if settings.is_symbolic else 2):
            arrays = generator.draw_arrays()
            compare_results(model, arrays, runtime.execute([array.copy() for array in arrays]))
        if name in _CONTINUOUS_FAMILIES:
            check_outlier(generator, model, runtime)


def check_outlier(generator, model, runtime):
    """One extreme input element must not change the results that do not depend on it."""
    arrays = generator.draw_arrays()
    if candidates := [array for array in arrays if array.dtype == np.float32 and array.ndim]:
        array = generator.choose(*candidates)
        index = generator.random.randrange(array.size)
        array.flat[index] = generator.choose(np.nan, np.inf, -np.inf, 1e20, -1e9)
        results = runtime.execute(arrays)
        array.flat[index] = np.nan
        compare_results(model, arrays, results, extra_tolerance=1e-4)


def describe_failure(name, seed, cause, isa=kernels.ISA):
    settings = "default settings" if name == ONNX_FAMILY else FAMILIES[name].draw_settings(seed)
    command = f"NNRT_ISA={isa} python -m tests.differential --family {name} --seed {seed}"
    return f"{name} graph {seed}, {settings}\n    {cause}\n    {command}"


def find_failure(name, seed):
    """Return the description of the case's failure, or None if it passes."""
    try:
        run_case(name, seed)
    except Exception as error:
        return describe_failure(name, seed, " ".join("".join(traceback.format_exception_only(error)).split())[:400])
    return None
