"""Loads a model's signatures from the plan cache if possible, and otherwise through its front end."""

import functools
import weakref
from copy import replace
from pathlib import Path
from typing import TYPE_CHECKING

from nnrt.errors import InputError, UnsupportedError, escape_unprintable
from nnrt.execution.planner_threads import PlanningLock, import_module
from nnrt.execution.session import Session, make_read_only_view
from nnrt.execution.variants import Variants
from nnrt.executor.memory import ConstantStore
from nnrt.executor.state import State
from nnrt.graph import ModelGraph, Subgraph
from nnrt.io import model_source
from nnrt.planner.options import PlannerOptions

if TYPE_CHECKING:
    from nnrt.execution.plan_cache import CacheEntry


def _break_cycles(model: ModelGraph) -> None:
    """Break reference cycles, so that the file and its weights are freed with their last runtime, without a GC pass."""
    for graph in (*model.main.walk_subgraphs(), *model.referenced):
        for operation in graph.operations:
            for output in operation.outputs:
                output.producer = None
    model.signatures.clear()


def open_source(
    source: model_source.ModelSourceLike, options: PlannerOptions, cache_dir: Path | None
) -> model_source.ModelSource:
    """Take the snapshot of a model file. Without a cache the planner is needed, so it is imported meanwhile."""

    def import_planner(format_name: str) -> None:
        with PlanningLock():
            for name in ("frontends.dispatch", f"frontends.{format_name}", "planner.pipeline"):
                import_module(f"nnrt.{name}")
            options.host.load_backend()

    return model_source.ModelSource.open(source, cache_dir, None if cache_dir else import_planner)


class ModelLoader:
    """Opens the signatures of one model, which share its constants. The file is parsed only on a cache miss."""

    def __init__(
        self, source: model_source.ModelSource | ModelGraph, options: PlannerOptions, cache_dir: Path | None
    ) -> None:
        self.source, self.options = source, replace(options, cache_dir=cache_dir)
        self._store, self._planning_lock, self._reading_lock = ConstantStore(), PlanningLock(), PlanningLock()
        self._model = source if isinstance(source, ModelGraph) else None
        self._weights = None
        if cache_dir and options.devices is None:
            from nnrt.execution.cached_weights import CachedWeights

            self._weights = CachedWeights(cache_dir)

    def open_signature(self, signature: str | None) -> Variants:
        file = self.source.source if isinstance(self.source, ModelGraph) else self.source
        entry = self._create_entry(file, signature)
        if file and entry and entry.is_current() and (cached := entry.contents):
            file.release_pages()
            read = functools.partial(self._read_model, signature)
            model = ModelGraph(
                Subgraph(),
                cached.inputs,
                cached.outputs,
                "deferred",
                variables=cached.variables,
                frontend_data=read,
                source=file,
            )
        else:
            model = self._read_model(signature)
            self._require_support(model)
        return Variants(model, self.options, self._store, self._planning_lock, entry)

    def _create_entry(self, file: model_source.ModelSource | None, signature: str | None) -> CacheEntry | None:
        if self._weights is None or not (file := file or self._digest_source):
            return None
        from nnrt.execution.plan_cache import CacheEntry  # A start without a cache does not import it.

        default_signature = self.source.signature if isinstance(self.source, ModelGraph) else None
        key = signature or default_signature, self.options.threads, self.options.preference
        return CacheEntry(self._weights, file, *key)

    @functools.cached_property
    def _digest_source(self) -> model_source.ModelSource | None:
        """The private file that stands for a model built in code in its cache key: the model's digest."""
        from nnrt.execution.model_digest import compute_model_digest

        digest = compute_model_digest(self._read_model(None))
        return model_source.ModelSource(memoryview(digest)) if digest else None

    def _read_model(self, signature: str | None) -> ModelGraph:
        with self._reading_lock:
            if self._model is None:
                assert isinstance(self.source, model_source.ModelSource)
                dispatch = import_module("nnrt.frontends.dispatch")  # A cached start does not import it.
                import_module(f"nnrt.frontends.{model_source.detect_format(self.source)}")
                self._model = dispatch.read_model(self.source, signature)
                assert self._model
                weakref.finalize(self, _break_cycles, self._model).atexit = False
        if signature is None:
            return self._model
        if signature not in self._model.signatures:
            raise InputError(
                f"the model has no signature {signature!r}; its signatures are {list(self._model.signatures) or 'none'}"
            )
        return self._model.signatures[signature]

    def _require_support(self, model: ModelGraph) -> None:
        with self._reading_lock:
            dispatch = import_module("nnrt.frontends.dispatch")
            is_cpu_only = all(device.load_backend() for device in self.options.devices or ())
            kinds = dispatch.list_unsupported_operators(model) if is_cpu_only else []
        if kinds:
            can_delegate = model.format == "onnx" and import_module("nnrt.frontends.onnx").can_delegate_to_onnxruntime(
                model
            )
            advice = ". With OnnxRuntimeDevice listed after CpuDevice, ONNX Runtime runs them" * can_delegate
            raise UnsupportedError(
                escape_unprintable(f"nnrt does not support these operations: {', '.join(kinds)}{advice}")
            )


def open_session(loader: ModelLoader) -> Session:
    """Return a session of the model's default signature, with its variables at their initial values."""
    variants = loader.open_signature(None)
    state = State([make_read_only_view(variable.initial) for variable in variants.model.variables])
    if variants.has_static_inputs:
        variants.plan_declared_shapes(state.values)
    return Session(variants, state)
