"""The fast path of `execute`: it binds arguments to a frame, runs it and returns outputs, without running Python code.

Other cases go to the Python subclass, which converts the arguments, plans for them or raises.
"""

import numpy as np

from nnrt.errors import ExecutionError, InputError

cimport cython
cimport numpy as cnp
from cpython.object cimport PyObject, PyTypeObject
from cpython.ref cimport Py_INCREF, Py_XDECREF
from cpython.tuple cimport PyTuple_GET_ITEM, PyTuple_New, PyTuple_SET_ITEM

from nnrt._core cimport Frame
from nnrt.executor.executable cimport DENSE, Executable, is_dense
from nnrt.executor.interrupts cimport ExecutionContext
from nnrt.executor.repeat_counter cimport RepeatCounter
from nnrt.executor.state cimport State
from nnrt.kernels.abi cimport index_t
from nnrt.target.intrinsics cimport read_clock

cnp.import_array()


cdef extern from "Python.h":
    object PyType_GenericAlloc(PyTypeObject*, Py_ssize_t)

cdef enum:
    MAX_NATIVE_CONVERSION_SIZE = 1 << 22  # Arrays of this size are converted in Python, which checks the memory limit.


cdef object _MISSING = object()


cdef bint _overlaps_any(cnp.ndarray array, tuple others, index_t count) noexcept:
    cdef char* start = <char*>cnp.PyArray_DATA(array)
    cdef char* other
    cdef index_t index
    for index in range(count):
        if cnp.PyArray_Check(others[index]):
            other = <char*>cnp.PyArray_DATA(<cnp.ndarray>others[index])
            if other < start + cnp.PyArray_NBYTES(array) and start < other + cnp.PyArray_NBYTES(others[index]):
                return True
    return False


cdef inline bint _starts_at(cnp.ndarray array, target) noexcept:
    return cnp.PyArray_Check(target) and cnp.PyArray_DATA(array) == cnp.PyArray_DATA(<cnp.ndarray>target)


cdef inline void _set_item(values, index_t index, value) noexcept:
    Py_INCREF(value)
    PyTuple_SET_ITEM(values, index, value)


cdef inline void _replace_item(values, index_t index, value) noexcept:
    cdef PyObject* old = PyTuple_GET_ITEM(values, index)
    _set_item(values, index, value)
    Py_XDECREF(old)


cdef object _get_timeout(const ExecutionContext* execution):
    """Return the seconds until the deadline, or None if there is none."""
    return (execution.deadline - read_clock()) / 1e9 if execution.deadline else None


cdef class Session:
    """The native base class of Runtime and Stream."""

    cdef list _executables
    cdef RepeatCounter _repeat_counter
    cdef tuple _names
    cdef tuple _dtypes
    cdef index_t _required_count  # All later inputs are optional.
    cdef type _outputs_type
    cdef index_t _output_count
    cdef tuple _encoders  # For each input, None or its function to a tensor. None if no input or output has one.
    cdef tuple _decoders
    cdef readonly State _state
    cdef public index_t _max_host_variable_bytes
    cdef public object _residence  # A DeviceResidence, if a device has arrays of its own.
    cdef ExecutionContext _settings

    def _configure(self, list executables, RepeatCounter repeat_counter, inputs, type outputs_type, State state,
                   index_t thread_count, loop_timeout, bint release_gil):
        """`executables` is shared with the Variants that changes it. `repeat_counter` may be None."""
        self._executables, self._repeat_counter = executables, repeat_counter
        self._names, self._dtypes = tuple([spec.name for spec in inputs]), tuple([spec.dtype for spec in inputs])
        self._required_count = max([0] + [index + 1 for index, spec in enumerate(inputs) if not spec.optional])
        self._outputs_type, self._output_count, self._state = outputs_type, len(outputs_type.names), state
        self._settings.context.thread_count, self._settings.release_gil = thread_count, release_gil
        self._settings.loop_timeout = 0 if loop_timeout is None else convert_to_nanoseconds(loop_timeout)

    def _set_converters(self, tuple encoders, tuple decoders):
        """Each converter takes a value, and a dict that the converters of one call share."""
        self._encoders, self._decoders = encoders, decoders

    def execute(self, inputs, *, out=None, timeout=None):
        """Run the model, and return its outputs as a tuple of arrays that can also be indexed by name.

        `inputs` is a mapping by name, a sequence in the model's order, or the one array of a one-input model.
        `out` holds arrays to write the outputs into, in the same forms. If the call takes longer than `timeout`
        seconds, it raises DeadlineError.
        """
        return self._run_with_state(inputs, out, timeout, None, None)

    def _execute(self, inputs, out=None, timeout=None, bytearray cancelled=None, Frame frame=None):
        """`execute`, which stops once `cancelled[0]` is set, and runs on `frame` if that is given."""
        return self._run_with_state(inputs, out, timeout, cancelled, frame)

    def _gather_inputs(self, inputs):
        """Return the dense arrays that a call with `inputs` would bind, followed by the variables."""
        return self._collect_arrays(inputs, {})

    cdef tuple _collect_arrays(self, inputs, dict unknown_strings):
        cdef index_t count = len(self._names), index
        cdef list variables = self._state.values
        cdef index_t argument_count = -1
        cdef bint is_single_array = count and self._required_count <= 1 and cnp.PyArray_Check(inputs)
        cdef bint by_name = type(inputs) is dict
        if is_single_array:
            argument_count = 1
        elif by_name or type(inputs) is list or type(inputs) is tuple:
            argument_count = len(inputs)
        if not self._required_count <= argument_count <= count:
            return self._collect_arrays(self._order_inputs(inputs), unknown_strings)
        cdef tuple arrays = PyTuple_New(count + len(variables))
        for index in range(count):
            if index >= argument_count:
                value = None
            elif by_name:
                value = (<dict>inputs).get(self._names[index], _MISSING)
                if value is _MISSING:  # An alias, an unknown name, or optional inputs out of order.
                    return self._collect_arrays(self._order_inputs(inputs), unknown_strings)
            else:
                value = inputs if is_single_array else inputs[index]
            is_omitted = value is None and index >= self._required_count
            if not is_omitted and self._encoders is not None and self._encoders[index] is not None:
                value = None if value is None else self._encoders[index](value, unknown_strings)
            if not is_omitted and not is_dense(value, (<cnp.dtype>self._dtypes[index]).type_num):
                value = self._coerce_input(index, value)
            _set_item(arrays, index, value)
        for index in range(len(variables)):
            _set_item(arrays, count + index, variables[index])
        return arrays

    cdef object _coerce_input(self, index_t index, value):
        cdef cnp.dtype dtype = self._dtypes[index]
        cdef int expected_type = dtype.type_num, actual_type = -1
        if cnp.PyArray_CheckExact(value):
            if cnp.PyArray_SIZE(<cnp.ndarray>value) < MAX_NATIVE_CONVERSION_SIZE:
                actual_type = cnp.PyArray_TYPE(<cnp.ndarray>value)
        elif type(value) is float or type(value) is dtype.type:
            actual_type = cnp.NPY_FLOAT64 if type(value) is float else expected_type
        elif type(value) is int and expected_type in (cnp.NPY_INT32, cnp.NPY_INT64) and -(1 << 31) <= value < 1 << 31:
            actual_type = expected_type
        if actual_type == expected_type or (actual_type == cnp.NPY_FLOAT64 and expected_type == cnp.NPY_FLOAT32):
            return cnp.PyArray_FROM_OTF(value, expected_type, DENSE | cnp.NPY_ARRAY_FORCECAST)
        return self._convert_input(index, value)

    cdef object _run_with_state(self, inputs, out, timeout, bytearray cancelled, Frame frame):
        cdef ExecutionContext execution = self._settings
        cdef State state = self._state
        cdef bint is_stateful = len(state.values) > 0
        execution.cancel_flag = NULL if cancelled is None else <char*>cancelled
        if timeout is not None:
            execution.timeout = convert_to_nanoseconds(timeout)
            execution.deadline = read_clock() + execution.timeout
        if not is_stateful:
            return self._convert_and_run(inputs, out, &execution, cancelled, frame)
        state.acquire(execution.deadline, execution.cancel_flag)
        try:
            return self._convert_and_run(inputs, out, &execution, cancelled, frame)
        finally:
            state.release()

    cdef inline object _convert_and_run(self, inputs, out, ExecutionContext* execution, bytearray cancelled,
                                        Frame frame):
        if self._decoders is None:
            return self._dispatch_call(self._collect_arrays(inputs, None), out, execution, cancelled, frame)
        cdef dict unknown_strings = {}
        cdef index_t index
        if out is not None:
            self._reject_converted_targets(self._collect_targets(out))
        outputs = self._dispatch_call(self._collect_arrays(inputs, unknown_strings), out, execution, cancelled, frame)
        for index in range(self._output_count):
            if self._decoders[index] is not None:
                _replace_item(outputs, index, self._decoders[index]((<tuple>outputs)[index], unknown_strings))
        return outputs

    cdef object _dispatch_call(self, tuple arrays, out, ExecutionContext* execution, bytearray cancelled, Frame frame):
        cdef Executable executable
        if frame is not None:
            executable = Executable(frame.program)
            if not executable.accepts(arrays):
                raise InputError("the inputs do not pass the guards of the frame's program")
            return self._run_frame(executable, frame, arrays, out, execution)
        executable = self._find_executable(arrays)
        cdef bint is_new_plan = executable is None
        if is_new_plan:
            executable = self._plan_executable(arrays, _get_timeout(execution), cancelled)
        executable.mark_used()
        if not executable.is_specializable:
            return self._run_frame(executable, executable.acquire_frame(), arrays, out, execution)
        if self._repeat_counter is not None and self._repeat_counter.record_call(arrays):
            self._plan_in_background(arrays)
        cdef ExecutionContext retry_execution = execution[0]
        try:
            return self._run_frame(executable, executable.acquire_frame(), arrays, out, execution)
        except ExecutionError:
            if not self._should_retry_exactly(arrays, is_new_plan):
                raise
        executable = self._plan_executable(arrays, _get_timeout(execution), cancelled, is_exact=True)
        return self._run_frame(executable, executable.acquire_frame(), arrays, out, &retry_execution)

    cdef inline Executable _find_executable(self, tuple arrays):
        cdef Executable executable
        with cython.critical_section(self._executables):
            for executable in self._executables:
                if executable.accepts(arrays):
                    return executable
        return None

    cdef object _run_frame(self, Executable executable, Frame frame, tuple arrays, out, ExecutionContext* execution):
        cdef tuple targets = None if out is None else self._collect_targets(out)
        cdef index_t index, count = self._output_count
        cdef list device_targets = None
        if self._residence is not None and self._involves_device(frame, arrays, targets):
            frame.has_resident_tensors = True
            device_targets = self._residence.begin_call(
                frame.program, frame.step_runners, arrays, targets, self._state.values
            )
        executable.bind_inputs(frame, arrays)
        # The items of an Outputs are its only state, so it is filled as a plain tuple is.
        outputs = PyType_GenericAlloc(<PyTypeObject*>self._outputs_type, count)
        for index in range(count):
            target = None if targets is None else targets[index]
            if cnp.PyArray_Check(target) and _overlaps_any(target, arrays, len(arrays)):
                target = None
            _set_item(outputs, index, executable.bind_output(frame, index, target))
        cdef list variables = None
        if executable.updated_variables:
            variables = executable.bind_variables(frame, self._state.back_buffers)
        if frame.calls_python:
            frame.operands = arrays, outputs, variables

        frame.execute(execution)

        if not executable.is_static:
            for index in range(count):
                if (<tuple>outputs)[index] is None:
                    target = None if targets is None else targets[index]
                    _replace_item(outputs, index, executable.take_output(frame, index, target))
            if variables is not None:
                executable.take_variables(frame, variables)
        if device_targets is not None:
            self._residence.finish_call(
                frame.program, frame.step_runners, device_targets, outputs, variables, self._state.values
            )
        for index in range(0 if targets is None else count):
            if device_targets and device_targets[index] is not None:
                _replace_item(outputs, index, targets[index])
            elif targets[index] is not None and not _starts_at((<tuple>outputs)[index], targets[index]):
                _replace_item(outputs, index, self._copy_output(index, (<tuple>outputs)[index], targets[index]))
        if variables is not None:
            self._state.commit(executable.updated_variables, variables)
        executable.release_frame(frame)
        return outputs

    cdef bint _involves_device(self, Frame frame, tuple arrays, tuple targets) except -1:
        """Whether any array is on a device or could move there. Other calls skip DeviceResidence, which is slow."""
        for array in arrays if targets is None else arrays + targets:
            if array is not None and not cnp.PyArray_CheckExact(array):
                return True
        if frame.calls_python and not frame.has_resident_tensors:
            for array in self._state.values:
                if cnp.PyArray_NBYTES(array) > self._max_host_variable_bytes:
                    return True
        return frame.has_resident_tensors

    cdef tuple _collect_targets(self, out):
        if self._output_count == 1 and cnp.PyArray_Check(out):
            return (out,)
        is_ordered = type(out) in (tuple, list) and len(out) == self._output_count
        cdef tuple targets = tuple(out) if is_ordered else self._order_outputs(out)
        cdef index_t index
        for index in range(len(targets)):
            if cnp.PyArray_Check(targets[index]) and (
                not cnp.PyArray_ISCONTIGUOUS(targets[index]) or _overlaps_any(targets[index], targets, index)
            ):
                self._require_disjoint(targets)
        return targets


cpdef index_t convert_to_nanoseconds(seconds) except -1:
    if not isinstance(seconds, (int, float, np.number)) or not seconds >= 0:
        raise InputError(f"timeout: expected a non-negative number of seconds, got {seconds!r}")
    return max(<index_t>(min(float(seconds), 1e9) * 1e9), 1)
