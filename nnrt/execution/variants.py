"""Decides when to plan, and for which inputs.

The first call waits for a general plan, in which every size that the model leaves unknown is symbolic. Shapes that
repeat then get an exact plan, which a background thread makes.
"""

import contextlib
import threading
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from nnrt.errors import DeadlineError, Error, ExecutionError, InputError, ModelError, UnsupportedError
from nnrt.execution import input_variants
from nnrt.execution.arguments import check_shape
from nnrt.execution.executable_table import ExecutableTable
from nnrt.execution.input_variants import Arrays, Guards, InputAxis, Shapes, StreamInputs
from nnrt.execution.planner_threads import PlanningLock, import_module, start_planner_thread
from nnrt.executor.executable import Executable
from nnrt.executor.memory import ConstantStore
from nnrt.executor.program import Program
from nnrt.executor.repeat_counter import RepeatCounter
from nnrt.graph import ModelGraph, TensorSpec, dims
from nnrt.graph.specialization import SpecializationRequired
from nnrt.graph.specs import get_storage_spec
from nnrt.limits import limits
from nnrt.planner.options import MAX_SPECIALIZED_BYTES, InputVariant, PlannerOptions
from nnrt.planner.plan import Plan
from nnrt.target.c_runtime import release_free_memory

if TYPE_CHECKING:
    from nnrt.execution.plan_cache import CacheEntry

REPEAT_THRESHOLD = 3
"""The number of calls with equal shapes that starts the first exact plan. It doubles with each one, so that the number
of exact plans is at most logarithmic in the number of calls."""
LONG_RECORDING_FRAME_COUNT = 4096
"""From this many frames, an exact plan saves more time than it takes, so a call that has to plan makes that too."""
_POLL_SECONDS = 0.01
_MIN_TRIM_BYTES = 1 << 20
_NO_STREAM_INPUTS = StreamInputs({}, ())


class Variants:
    """The plans of one signature. `lock` is held while planning, and never by a call that has a plan."""

    def __init__(
        self,
        model: ModelGraph,
        options: PlannerOptions,
        store: ConstantStore,
        lock: PlanningLock,
        entry: CacheEntry | None = None,
        stream_inputs: StreamInputs = _NO_STREAM_INPUTS,
    ) -> None:
        self.model, self.options, self.store, self.lock, self.entry = model, options, store, lock, entry
        self.serializes_calls = all(variable.is_random_state for variable in model.variables)
        """Whether the variables allow calls in any order, so that overlapping calls wait instead of failing."""
        self._table = ExecutableTable()
        self.executables, self.find_accepting = self._table.executables, self._table.find_accepting
        self.plan_count = 0
        self.latest_plan: Plan | None = None
        """The latest plan that was not made in the background."""
        self.is_frozen = False
        """Whether a call that needs a new plan raises InputError. `Runtime.prepare` can still plan."""
        self.repeat_counter = RepeatCounter(
            REPEAT_THRESHOLD, stream_inputs.batched_input_count, stream_inputs.fixed_indexes
        )
        self.input_specs = tuple(map(get_storage_spec, model.inputs))
        """The tensors that the plans take."""
        self._declared_shapes = dict(enumerate(spec.shape for spec in self.input_specs)) | stream_inputs.variable_shapes
        self._specs = [
            *self.input_specs,
            *(
                TensorSpec(variable.name, variable.initial.dtype, self._declared_shapes.get(index))
                for index, variable in enumerate(model.variables, len(model.inputs))
            ),
        ]
        self._fixed_indexes = stream_inputs.fixed_indexes
        self._frame_axes = {(index, 0) for index in range(stream_inputs.batched_input_count)}
        # Other devices may support only static shapes, and do not expect `prepare` on a background thread.
        self._starts_general = all(type(device) is type(options.host) for device in options.devices or ())
        self._first_sizes: dict[InputAxis, int] = {}
        self._varying = set(self._frame_axes)
        self._request_thread: threading.Thread | None = None
        self._background_thread: threading.Thread | None = None
        if entry and entry.is_current() and entry.contents:
            for program, plan, is_general in entry.contents.plans:
                self.executables.append(self._create_executable(program, plan, is_general))
                self.latest_plan = plan
                entry.weights.unadopted_constants += program.constants
            self._first_sizes, self._varying = dict(entry.contents.first_sizes), set(entry.contents.varying)

    @property
    def has_static_inputs(self) -> bool:
        return all(spec.is_static or spec.optional for spec in self.input_specs)

    def get_or_plan(self, arrays: Arrays, *, is_exact: bool = False) -> Executable:
        """Return the executable for these inputs and variables, and plan it if none accepts them.

        With `is_exact`, an executable that could be specialized further does not count.
        """
        if executable := self._find_or_validate(arrays, is_exact):
            return executable
        with self.lock:
            if executable := self._find_or_validate(arrays, is_exact):
                return executable
            if not is_exact:
                executable = self._plan_for_call(arrays, is_general=self._starts_general)
                if executable.is_specializable and self._is_long_recording(arrays):
                    with contextlib.suppress(Error):
                        return self.get_or_plan(arrays, is_exact=True)
                return executable
            executable = self._plan_exact(arrays)
            self.latest_plan = executable.plan
            return self._add_executable(executable)

    def wait_for_executable(
        self, arrays: Arrays, timeout: float | None, cancel_flag: bytearray | None, *, is_exact: bool
    ) -> Executable:
        """`get_or_plan` on another thread, which continues after `timeout` seconds or once `cancel_flag[0]` is set."""
        deadline = None if timeout is None else time.monotonic() + timeout
        arrays, outcomes = _copy_small_arrays(arrays), list[Executable | BaseException]()

        def plan_and_record() -> None:
            try:
                outcomes.append(self.get_or_plan(arrays, is_exact=is_exact))
            except Exception as error:
                outcomes.append(error)

        while not outcomes:
            if executable := self._find_or_validate(arrays, is_exact):
                return executable
            # One thread at a time, so that calls which time out do not accumulate threads.
            if not (thread := self._request_thread) or not thread.is_alive():
                if outcomes:
                    break
                if not (thread := start_planner_thread(plan_and_record)):
                    return self.get_or_plan(arrays, is_exact=is_exact)
                self._request_thread = thread
            if cancel_flag and cancel_flag[0]:
                raise ExecutionError("the execution was cancelled")
            if (remaining_seconds := _POLL_SECONDS if deadline is None else deadline - time.monotonic()) <= 0:
                raise DeadlineError("execution exceeded its timeout while waiting for a plan")
            thread.join(min(remaining_seconds, _POLL_SECONDS))
        if isinstance(outcome := outcomes.pop(), Executable):
            return outcome
        try:
            raise outcome
        finally:
            del outcome  # Its traceback references this frame.

    def get_or_plan_exact(self, arrays: Arrays) -> Executable:
        """Return the executable that repeated calls with `arrays` would use, unless `prepare` made one for them."""
        executable = self._find_or_validate(arrays, is_exact=False)
        if executable and (executable.is_pinned or self.is_frozen or not executable.is_specializable):
            return executable
        return self.get_or_plan(arrays, is_exact=self._starts_general and self._has_exact_variant(arrays))

    def plan_in_background(self, arrays: Arrays) -> None:
        """Start an exact plan for `arrays`, unless another one is in progress."""
        if self.is_frozen or (self._background_thread and self._background_thread.is_alive()):
            return
        arrays = _copy_small_arrays(arrays)
        self.repeat_counter.threshold *= 2
        self._background_thread = start_planner_thread(lambda: self._specialize(arrays))

    def plan_declared_shapes(self, variables: Sequence[np.ndarray]) -> Executable | None:
        """Return an executable for the declared shapes, with unknown sizes symbolic. None if planning needs inputs."""
        if any(spec.shape is None and not spec.optional for spec in self.input_specs):
            return None
        shapes = [
            None if spec.optional else tuple(size if isinstance(size, int) else 1 for size in spec.shape or ())
            for spec in self.input_specs
        ]
        shapes += [variable.shape for variable in variables]
        with self.lock:
            try:
                return self._find_symbolic(shapes) or self._plan_shapes(shapes, None, is_general=True)
            except SpecializationRequired:
                return None
            except ModelError, InputError:
                if None in shapes:  # The omitted optional inputs may be the cause.
                    return None
                raise

    def plan_symbolic_shapes(self, arrays: Arrays) -> Executable:
        """Return an executable that accepts `arrays`, with the sizes that the model leaves unknown symbolic."""
        self._validate_shapes(arrays)
        with self.lock:
            return self._table.find_accepting(arrays, is_general=True) or self._plan_for_call(arrays, is_general=True)

    def set_frozen(self, is_frozen: bool) -> None:
        with self.lock:
            self.is_frozen = is_frozen
            self.repeat_counter.threshold = 0 if is_frozen else self.repeat_counter.threshold or REPEAT_THRESHOLD

    def describe_frozen_plans(self) -> list[tuple[Guards, bool]] | None:
        """Return each plan's guards and whether it is general, or None if the plans are not frozen."""
        executables = self.executables.copy()
        return (
            [(input_variants.describe_guards(x.program), x.is_general) for x in executables] if self.is_frozen else None
        )

    def restore_frozen_plans(self, descriptions: Iterable[tuple[Guards, bool]]) -> None:
        """Make the plans that `describe_frozen_plans` described, and freeze."""
        with self.lock:
            existing = {input_variants.describe_guards(x.program): x for x in self.executables}
            for guards, is_general in descriptions:
                if guards not in existing:
                    variants = input_variants.restore_input_variants(self._specs, guards)
                    existing[guards] = self._add_executable(self._run_planner(variants, is_general))
                    self.latest_plan = existing[guards].plan
                existing[guards].is_pinned = True
            self.set_frozen(True)

    def _find_or_validate(self, arrays: Arrays, is_exact: bool) -> Executable | None:
        """Return the executable that accepts `arrays`. If there is none, raise InputError unless one may be planned."""
        if (executable := self._table.find_accepting(arrays)) and not (is_exact and executable.is_specializable):
            return executable
        self._validate_shapes(arrays)
        if self.is_frozen:
            raise InputError(f"the runtime is frozen, and has no plan for {self._format_shapes(arrays)}")
        return None

    def _find_symbolic(self, shapes: Shapes) -> Executable | None:
        """Return the executable for `shapes` in which every varying size is symbolic and no value is specialized."""
        varying = self._varying | self._list_unknown_axes(shapes)
        expected_sizes: list[Any] = [
            shape and tuple(None if (index, axis) in varying else size for axis, size in enumerate(shape))
            for index, shape in enumerate(shapes)
        ]
        for executable in self.executables:
            bindings = executable.program.inputs
            if [binding and binding.sizes for binding in bindings] == expected_sizes and not any(
                binding and binding.value for binding in bindings
            ):
                return executable
        return None

    def _list_unknown_axes(self, shapes: Shapes) -> set[InputAxis]:
        return input_variants.list_unknown_axes(self._declared_shapes.items(), shapes)

    def _list_fixed_scalars(self, arrays: Arrays) -> list[int]:
        return [index for index in self._fixed_indexes if np.size(arrays[index]) == 1]  # type: ignore[arg-type]

    def _is_long_recording(self, arrays: Arrays) -> bool:
        shapes = _get_shapes(arrays)
        return any((shapes[index] or (0,))[0] >= LONG_RECORDING_FRAME_COUNT for index, _ in self._frame_axes)

    def _has_exact_variant(self, arrays: Arrays) -> bool:
        """Return whether an exact plan for `arrays` would assume more than a general one."""
        varying = self._varying | self._list_unknown_axes(_get_shapes(arrays))
        return bool(varying - self._frame_axes or self._list_fixed_scalars(arrays))

    def _validate_shapes(self, arrays: Arrays) -> None:
        for array, spec in zip(arrays, self._specs, strict=True):
            if array is not None:
                check_shape(array.shape, spec)
                if array.ndim > limits.rank or max(array.shape, default=0) > dims.MAX_SIZE:
                    raise InputError(
                        f"input {spec.name!r} has shape {array.shape}: expected a rank of at most "
                        f"{limits.rank} and sizes of at most {dims.MAX_SIZE}"
                    )

    def _specialize(self, arrays: Arrays) -> None:
        with self.lock, contextlib.suppress(Error):  # If planning fails, the general plan still serves these calls.
            general = self._table.find_accepting(arrays)
            if general and general.is_specializable and not self.is_frozen:
                exact = self._plan_exact(arrays)
                if not _calls_extensions(exact):  # One has been registered since the general plan was made.
                    exact.warm_up()
                    self._add_executable(exact)
                    general.free_idle_frames()

    def _plan_for_call(self, arrays: Arrays, *, is_general: bool) -> Executable:
        return self._plan_shapes(_get_shapes(arrays), arrays, is_general=is_general)

    def _plan_shapes(self, shapes: Shapes, arrays: Arrays | None, *, is_general: bool) -> Executable:
        """Plan with the sizes that have changed symbolic, and with `is_general` all unknown ones too."""
        sizes = {(index, axis): size for index, shape in enumerate(shapes) for axis, size in enumerate(shape or ())}
        varying = self._varying | {axis for axis, size in sizes.items() if self._first_sizes.get(axis, size) != size}
        unknown_axes = self._list_unknown_axes(shapes)
        varying |= unknown_axes if is_general else set()
        variants = input_variants.create_input_variants(
            self._specs, shapes, arrays, varying, allows_empty=self._starts_general
        )
        try:
            executable = self._run_planner(variants, unknown_axes <= varying)
        except ModelError, UnsupportedError:
            if arrays is None or (self.has_static_inputs and not varying and not self._fixed_indexes):
                raise
            executable = self._plan_exact(arrays, has_static_frame_count=True)
            executable.is_general = unknown_axes <= varying
        self._first_sizes, self._varying, self.latest_plan = sizes | self._first_sizes, varying, executable.plan
        return self._add_executable(executable)

    def _plan_exact(self, arrays: Arrays, *, has_static_frame_count: bool = False) -> Executable:
        variants = input_variants.create_input_variants(
            self._specs,
            _get_shapes(arrays),
            arrays,
            set() if has_static_frame_count else self._frame_axes,
            allows_empty=False,
            constant_indexes=self._list_fixed_scalars(arrays),
        )
        try:
            return self._run_planner(variants, is_general=False)
        except ModelError as error:
            if self.has_static_inputs:
                raise
            raise InputError(f"the model cannot run on {self._format_shapes(arrays)}: {error}") from error

    def _run_planner(self, variants: Sequence[InputVariant | None], is_general: bool) -> Executable:
        pipeline = import_module("nnrt.planner.pipeline")  # A cached start does not import the planner.
        if self.entry:
            constants, self.entry.weights.unadopted_constants = self.entry.weights.unadopted_constants, []
            self.store.adopt(constants)
        try:
            program, plan = pipeline.plan_program(self.model, variants, self.options, self.store)
        except MemoryError as error:
            raise UnsupportedError(f"there is not enough memory to plan the model: {error}") from None
        self.plan_count += 1
        return self._create_executable(input_variants.add_empty_axes(program, variants), plan, is_general)

    def _create_executable(self, program: Program, plan: Plan, is_general: bool) -> Executable:
        executable = Executable(program, plan)
        bindings = [(index, binding) for index, binding in enumerate(program.inputs) if binding]
        symbolic_axes = {(index, axis) for index, x in bindings for axis, size in enumerate(x.sizes) if size is None}
        has_fixed_scalar = any(
            index in self._fixed_indexes and x.value is None and set(x.sizes) <= {1} for index, x in bindings
        )
        executable.is_general = is_general
        executable.is_specializable = (
            self._starts_general
            and bool(symbolic_axes - self._frame_axes or has_fixed_scalar)
            and not _calls_extensions(executable)
        )
        return executable

    def _add_executable(self, executable: Executable) -> Executable:
        self._table.add_executable(executable)
        if self.entry:
            from nnrt.execution.plan_cache import CacheContents, CachedPlan

            plans = [CachedPlan(x.program, x.plan, x.is_general) for x in self.executables if not _calls_extensions(x)]
            self.entry.write(CacheContents.from_model(self.model, plans, self._first_sizes, self._varying))
        if self.model.source:
            self.model.source.release_pages()
        if sum(constant.nbytes for constant in executable.program.constants) > _MIN_TRIM_BYTES:
            release_free_memory()
        return executable

    def _format_shapes(self, arrays: Arrays) -> str:
        pairs = zip(self.model.inputs, _get_shapes(arrays), strict=False)
        return ", ".join(f"{spec.name!r} of shape {shape}" for spec, shape in pairs)


def _get_shapes(arrays: Arrays) -> Shapes:
    return [None if array is None else array.shape for array in arrays]


def _copy_small_arrays(arrays: Arrays) -> Arrays:
    """Copy the arrays whose values the planner may read, since the caller can modify them once its call returns."""
    return tuple(x.copy() if x is not None and x.nbytes <= MAX_SPECIALIZED_BYTES else x for x in arrays)


def _calls_extensions(executable: Executable) -> bool:
    """Return whether the program holds a function of an extension or a device, which is an object of this process."""
    return bool(executable.program.callbacks or executable.program.owners)
