"""Runtime: the public interface for planning and executing a model."""

import os
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnrt.devices.cpu.device import CpuDevice
from nnrt.errors import InputError
from nnrt.execution.model_loader import ModelLoader, open_source
from nnrt.execution.session import Session, make_read_only_view
from nnrt.execution.thread_count import resolve_thread_count
from nnrt.execution.variants import Variants
from nnrt.executor.executable import Executable
from nnrt.executor.state import State
from nnrt.frontends.stream_bindings import StreamConnections
from nnrt.graph import ModelGraph
from nnrt.io.cache_directory import resolve_cache_directory
from nnrt.io.model_source import ModelSourceLike
from nnrt.io.pickle_records import Record, Reduction, convert_optional, reduce_to_record
from nnrt.outputs import Outputs
from nnrt.planner.options import PlannerOptions
from nnrt.planner.plan import Plan
from nnrt.stream import Stream, StreamPlans, substitute_values
from nnrt.target.c_runtime import release_free_memory
from nnrt.version import __version__

if TYPE_CHECKING:
    from concurrent.futures import Future

    from nnrt.devices import Device
    from nnrt.execution.profiling import Profile


class Runtime(Session):
    """Plans and executes a model.

    Planning happens at construction if the input shapes are static, and otherwise at the first call. Threads may share
    a runtime, unless its model has variables other than random generators' counters.

    - `source`: the path or bytes of an ONNX or TFLite file, or a Model.
    - `signature`: the name of the entry point, in a file that has several.
    - `threads`: the thread count. None follows NNRT_THREADS, else the process's affinity and CPU quota.
    - `devices`: the devices among which the model is partitioned. None runs it all on the CPU.
    - `preference`: what devices optimize for: "fast_single_answer", "sustained_speed" or "low_power".
    - `loop_timeout`: the limit in seconds for any one loop, or None for no limit.
    - `cache_dir`: a directory that stores plans, so that later processes skip parsing and planning. None follows
      NNRT_CACHE_DIR.
    - `release_gil`: whether other Python threads can run during a call.
    """

    def __init__(
        self,
        source: ModelSourceLike | ModelGraph,
        *,
        signature: str | None = None,
        threads: int | None = None,
        devices: Sequence[Device] | None = None,
        preference: str = "fast_single_answer",
        loop_timeout: float | None = 60.0,
        cache_dir: str | os.PathLike[str] | None = None,
        release_gil: bool = True,
    ) -> None:
        options = PlannerOptions(
            CpuDevice(),
            resolve_thread_count(threads),
            None if devices is None else tuple(devices),
            preference,
            loop_timeout,
            release_gil,
        )
        cache_directory = resolve_cache_directory(cache_dir)
        loader = ModelLoader(
            source if isinstance(source, ModelGraph) else open_source(source, options, cache_directory),
            options,
            cache_directory,
        )
        self._open(loader, signature, threads)

    def _open(
        self, loader: ModelLoader, signature: str | None, threads: int | None, state: State | None = None
    ) -> None:
        self._loader, self._signature, self._threads = loader, signature, threads
        self._stream_plans_by_connections: dict[StreamConnections, StreamPlans] = {}
        variants = loader.open_signature(signature)
        self._initial_values = [make_read_only_view(variable.initial) for variable in variants.model.variables]
        state = state or State(self._initial_values)
        state.check_dtypes([value.dtype for value in self._initial_values])
        state.serializes_calls = variants.serializes_calls
        super().__init__(variants, state)
        if variants.has_static_inputs:
            variants.plan_declared_shapes(self._state.values)

    @property
    def plan_count(self) -> int:
        """The number of plans that this runtime and its streams have made, not counting those read from the cache."""
        return sum(variants.plan_count for variants in self._list_variants())

    def _list_variants(self) -> list[Variants]:
        stream_plans = list(self._stream_plans_by_connections.values())
        return [self._variants, *(x for plans in stream_plans for x in (plans.one_frame, plans.many_frames))]

    def submit(self, inputs: Any, *, out: Any = None, timeout: float | None = None) -> Future[Outputs]:
        """Run `execute` on a worker thread, and return a Future of its outputs.

        `inputs` and `out` are as in `execute`, and must not be modified until the future is done. `timeout`, in
        seconds, includes the time in the queue. The future's `cancel` also stops a running call.
        """
        from nnrt.execution.async_execution import submit

        return submit(self, inputs, out, timeout)

    def prepare(self, *example_inputs: Any, freeze: bool = False) -> None:
        """Plan now, with the unknown dimensions symbolic, and fault in the working memory. Variables are unchanged.

        Each of `example_inputs` is the inputs of one call, which is planned and run once. These plans are never
        evicted. With `freeze`, nothing is planned later, and a call that would need a new plan raises InputError.
        """
        for example in example_inputs:
            self._variants.plan_symbolic_shapes(self._gather_inputs(example)).is_pinned = True
            self._fork_session().execute(example)
        if not example_inputs:
            executable = self._plan_declared_shapes("prepare")
            executable.is_pinned = True
            executable.warm_up()
        self._variants.set_frozen(freeze)

    def plan(self, inputs: Any = None) -> Plan:
        """Return the plan for `inputs`: one for their exact shapes, made now, unless `prepare` made one that fits.

        Without `inputs`, return the latest plan that was not made in the background, or one for the declared shapes.
        """
        if inputs is not None:
            return self._variants.get_or_plan_exact(self._gather_inputs(inputs)).plan
        return self._variants.latest_plan or self._plan_declared_shapes("plan").plan

    def profile(self, inputs: Any, *, runs: int = 5) -> Profile:
        """Time each kernel call over `runs` executions on `inputs`, by node name. Variables are unchanged."""
        from nnrt.execution.profiling import profile_program

        executable = self._variants.get_or_plan_exact(self._gather_inputs(inputs))
        return profile_program(self._fork_session(), executable.program, inputs, runs)

    def _fork_session(self) -> Session:
        return Session(self._variants, State(self._state.snapshot()), counts_repeats=False)

    def _plan_declared_shapes(self, method: str) -> Executable:
        executable = self._variants.plan_declared_shapes(self._state.values)
        if executable is None:
            raise InputError(f"this model's plan depends on its inputs: pass example inputs to {method}()")
        return executable

    def stream(
        self,
        carry: Mapping[str, str] | None = None,
        *,
        initial: Mapping[str, Any] | None = None,
        fixed: Mapping[str, Any] | None = None,
        context: Mapping[str, int] | None = None,
    ) -> Stream:
        """Return a new Stream of this model, with its own state.

        `carry` maps an output to the input that it feeds on the next call. `initial` gives their first values, which
        are zero by default where the shape is static. `fixed` gives inputs that never change. `context` maps an input
        to how many values of the previous frame go before it, along the last axis.
        """
        plans = self._get_stream_plans(
            StreamConnections(tuple((carry or {}).items()), tuple(fixed or ()), tuple((context or {}).items()))
        )
        initial_values = substitute_values(plans, plans.defaults, initial, fixed)
        return Stream(self, plans, initial_values, initial_values)

    def _get_stream_plans(self, connections: StreamConnections) -> StreamPlans:
        if connections not in self._stream_plans_by_connections:
            self._stream_plans_by_connections.setdefault(
                connections, StreamPlans.from_connections(self._variants, connections)
            )
        return self._stream_plans_by_connections[connections]

    @property
    def variables(self) -> dict[str, np.ndarray]:
        """Copies of the model's own variables, by name."""
        variables = self._variants.model.variables
        return {variable.name: value.copy() for variable, value in zip(variables, self._state.snapshot(), strict=True)}

    def reset(self) -> None:
        """Restore the model's variables to their initial values."""
        self._state.assign(self._initial_values)

    def signature(self, name: str) -> Runtime:
        """Return a runtime for the entry point `name` of the same file, which shares the weights and variables."""
        other = Runtime.__new__(Runtime)
        other._open(self._loader, name, self._threads, self._state)
        return other

    def trim(self) -> None:
        """Free the working memory of earlier calls. The next call allocates it again."""
        for variants in self._list_variants():
            for executable in variants.executables:
                executable.free_idle_frames()
        release_free_memory()

    def __copy__(self) -> Runtime:
        other = Runtime.__new__(Runtime)
        other._open(self._loader, self._signature, self._threads, State(self._state.snapshot()))
        if (frozen_plans := self._variants.describe_frozen_plans()) is not None:
            other._variants.restore_frozen_plans(frozen_plans)
        return other

    def __reduce__(self) -> Reduction:
        from nnrt.devices.records import describe_device  # It imports every device.

        source, options = self._loader.source, self._loader.options
        is_built_in_code = isinstance(source, ModelGraph) and source.source is None
        return reduce_to_record(
            "runtime",
            # It precedes `source`, so that it is checked before pickle looks up the classes of a model built in code.
            required_release=Record("release", {"version": __version__}) if is_built_in_code else None,
            source=source,
            signature=convert_optional(str, self._signature),
            threads=convert_optional(int, self._threads),
            devices=None if options.devices is None else list(map(describe_device, options.devices)),
            preference=str(options.preference),
            loop_timeout=convert_optional(float, options.loop_timeout),
            release_gil=bool(options.release_gil),
            cache_dir=convert_optional(os.fspath, options.cache_dir),
            variables=self._state,
            frozen_plans=self._variants.describe_frozen_plans(),
        )
