"""Plans the models of a Generator, or reads their plans from the cache without parsing any file."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from nnrt.errors import UnsupportedError
from nnrt.execution.model_loader import ModelLoader
from nnrt.execution.plan_cache import CacheEntry
from nnrt.execution.planner_threads import import_module
from nnrt.execution.session import Session
from nnrt.execution.variants import Variants
from nnrt.executor.memory import ConstantStore
from nnrt.executor.program import Program
from nnrt.executor.state import State
from nnrt.generation.decoder_interface import ENCODER_MASK, ENCODER_STATES, get_present_name
from nnrt.generation.directory import ModelDirectory
from nnrt.graph import ModelGraph
from nnrt.io.model_source import ModelSource
from nnrt.model import read_model
from nnrt.planner.options import PlannerOptions


class Programs(NamedTuple):
    loop: Session
    encoder: Session | None
    first_step: Session | None
    """Computes the caches that the loop's decoder cannot: see `create_first_step_model`."""
    vocabulary_size: int
    plan_count: int
    loop_program: Program

    def make_resident(self, arrays: dict[str, np.ndarray], *, is_zero: bool = False) -> dict[str, np.ndarray]:
        """Return these inputs of the loop, in the memory of the device that runs it. `is_zero` spares the copy."""
        if not self.loop_program.callbacks:
            return arrays
        from nnrt.execution.device_residence import make_resident

        return {
            spec.name: make_resident(self.loop_program, index, arrays[spec.name], is_zero=is_zero)
            for index, spec in enumerate(self.loop.inputs)
            if spec.name in arrays
        }


class _WrapperLoader(ModelLoader):
    """Loads the model that `create_model` wraps around a file. It is called only on a cache miss."""

    def __init__(
        self,
        file: ModelSource,
        create_model: Callable[[], ModelGraph],
        key: object,
        options: PlannerOptions,
        store: ConstantStore,
    ) -> None:
        super().__init__(file, options, file.cache_dir)
        self._create_model, self._key, self._store = create_model, key, store

    def _create_entry(self, file: ModelSource | None, signature: str | None) -> CacheEntry | None:
        entry = super()._create_entry(file, signature)
        return entry and entry.derive_entry(self._key)

    def _read_model(self, signature: str | None) -> ModelGraph:
        return self._create_model()


def plan_programs(directory: ModelDirectory, options: PlannerOptions, cache_dir: Path | None) -> Programs:
    """Return the programs of `directory`, each frozen with one plan for all sizes."""
    store, planned = ConstantStore(), list[Variants]()
    open_file = functools.cache(lambda path: ModelSource.open(path, cache_dir))
    read_file = functools.cache(lambda path: read_model(open_file(path), None))

    def open_program(factory_name: str, paths: list[Path], *arguments: object) -> Session:
        def create_model() -> ModelGraph:
            factory = getattr(import_module("nnrt.generation.tracing.models"), factory_name)
            return factory(*map(read_file, paths), *arguments)

        layout = bool(directory.encoder), bool(directory.first_decoder), directory.head_size, directory.vocabulary_size
        key = factory_name, layout, [open_file(path).digest for path in paths[1:] if cache_dir]
        variants = _WrapperLoader(open_file(paths[0]), create_model, key, options, store).open_signature(None)
        if variants.plan_declared_shapes([]) is None:
            raise UnsupportedError(f"{open_file(paths[0])} cannot be planned for inputs of unknown sizes")
        variants.set_frozen(True)
        planned.append(variants)
        return Session(variants, State([]), counts_repeats=False)

    loop = open_program("create_loop_model", [directory.decoder], directory)
    encoder = open_program("create_encoder_model", [directory.encoder]) if directory.encoder else None
    if encoder:
        available = {ENCODER_MASK, ENCODER_STATES, *(spec.name for spec in encoder.outputs)}
        needs_first_step = any(
            spec.name.startswith("past") and get_present_name(spec.name) not in available for spec in loop.inputs
        )
    else:
        # Only a decoder that reads several tokens at a time has a chunk size.
        needs_first_step = all(spec.name != "chunk_size" for spec in loop.inputs)
    first_paths = [directory.first_decoder or directory.decoder, directory.decoder]
    first_step = open_program("create_first_step_model", first_paths, directory) if needs_first_step else None
    vocabulary_size = next(int(spec.shape[0] or 0) for spec in loop.inputs if spec.name == "is_eos" and spec.shape)
    plan_count = sum(variants.plan_count for variants in planned)
    return Programs(loop, encoder, first_step, vocabulary_size, plan_count, planned[0].executables[0].program)
