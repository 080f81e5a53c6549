"""Runs a Workload on nnrt, PyTorch or JAX, from host inputs to a host result, in float32 without TF32.

Each class has the functions that workloads call. Its `create_runners` returns a function for each way of running.
"""

import contextlib
import fcntl
import functools

import numpy as np


@contextlib.contextmanager
def _serialize_autotuning(workload):
    """A peer chooses its algorithms by timing its first run, which other workers' long kernels would disturb."""
    with open(__file__) as file:
        if not workload.step:
            fcntl.flock(file, fcntl.LOCK_EX)
        yield


class _ArrayFramework:
    """What nnrt and JAX share: channels-last images, and a loop that is traced."""

    def __init__(self, arrays, activations, while_loop):
        self._arrays, self._softmax, self._while_loop = arrays, activations.softmax, while_loop
        self.tanh, self.where, self.constant = arrays.tanh, arrays.where, arrays.asarray
        self.relu, self.sigmoid = activations.relu, activations.sigmoid
        self.gelu = functools.partial(activations.gelu, approximate=False)

    def linear(self, x, weights, bias):
        return x @ weights + bias

    def argmax(self, x):
        return self._arrays.argmax(x, -1)

    def take(self, table, indices):
        return table[indices]

    def swap_axes(self, x, first, second):
        return self._arrays.moveaxis(x, first, second)  # The axes are adjacent.

    def attend(self, query, keys, values, mask):
        scores = query @ self.swap_axes(keys, 2, 3) * query.shape[-1] ** -0.5
        return self._softmax(scores if mask is None else self.where(mask, scores, -np.inf)) @ values

    def convert_images(self, images):
        return self._arrays.moveaxis(images, 1, 3)

    def average_positions(self, x):
        return x.mean((1, 2))

    def compute_result(self, workload, weights, *inputs):
        state = workload.begin(self, weights, *inputs)
        if workload.step:
            state = self._while_loop(lambda state: state[-1], lambda state: workload.step(self, weights, state), state)
        return state[0]


class Nnrt(_ArrayFramework):
    def __init__(self):
        import nnrt

        super().__init__(nnrt.ops, nnrt.ops, nnrt.while_loop)
        self._nnrt, self.layer_norm, self.zeros = nnrt, nnrt.ops.layer_norm, nnrt.ops.zeros

    def update_cache(self, cache, row, position):
        return self._arrays.update_slice(cache, row, (0, 0, position, 0))

    def conv(self, x, filters, bias, stride):
        return self._arrays.conv(x, filters, bias, strides=stride, pads=[(filters.shape[0] // 2,) * 2] * 2)

    def max_pool(self, x):
        return self._arrays.max_pool(x, (3, 3), strides=2, pads=[(1, 1)] * 2)

    def trace_workload(self, workload):
        def compute_result(*inputs):
            return self.compute_result(workload, {k: self.constant(v) for k, v in workload.weights.items()}, *inputs)

        specs = [self._nnrt.TensorSpec(f"x{index}", x.dtype, x.shape) for index, x in enumerate(workload.inputs)]
        return self._nnrt.trace(compute_result, *specs)

    def create_runners(self, workload):
        model, devices = self.trace_workload(workload), self._nnrt.devices
        settings = {
            "nnrt": {"devices": [devices.CudaDevice()]},
            "nnrt, GPU or CPU": {"devices": [devices.CudaDevice(), devices.CpuDevice()]},
            "nnrt, one CPU thread": {"threads": 1},
            "nnrt, all CPU threads": {},
        }
        runtimes = {name: self._nnrt.Runtime(model, **options) for name, options in settings.items()}
        return {name: lambda inputs, runtime=runtime: runtime.execute(inputs)[0] for name, runtime in runtimes.items()}


class Jax(_ArrayFramework):
    def __init__(self):
        import jax

        jax.config.update("jax_default_matmul_precision", "highest")
        super().__init__(jax.numpy, jax.nn, jax.lax.while_loop)
        self._jax = jax

    def zeros(self, shape, dtype):
        return self._arrays.zeros(shape, self._jax.dtypes.canonicalize_dtype(dtype))

    def layer_norm(self, x, scale, bias):
        return self._jax.nn.standardize(x, epsilon=1e-5) * scale + bias

    def update_cache(self, cache, row, position):
        return self._jax.lax.dynamic_update_slice(cache, row, (0, 0, position, 0))

    def conv(self, x, filters, bias, stride):
        pads, layout = [(filters.shape[1] // 2,) * 2] * 2, ("NHWC", "OHWI", "NHWC")
        return self._jax.lax.conv_general_dilated(x, filters, (stride, stride), pads, dimension_numbers=layout) + bias

    def max_pool(self, x):
        lax, pads = self._jax.lax, ((0, 0), (1, 1), (1, 1), (0, 0))
        return lax.reduce_window(x, -np.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), pads)

    def create_runners(self, workload):
        # cuDNN reads filters as OHWI.
        weights = {name: np.moveaxis(x, 3, 0) if x.ndim == 4 else x for name, x in workload.weights.items()}
        weights = self._jax.device_put(weights)

        def create_runner(options):
            function = self._jax.jit(functools.partial(self.compute_result, workload), compiler_options=options)
            with _serialize_autotuning(workload):
                function(weights, *workload.inputs).block_until_ready()
            return lambda inputs: np.asarray(function(weights, *inputs))

        # By default, XLA reads a loop's condition back to the host.
        graph_options = {
            "xla_gpu_enable_command_buffer": "FUSION,CUBLAS,CUBLASLT,CUDNN,CUSTOM_CALL,CONDITIONAL,WHILE",
            "xla_gpu_graph_min_graph_size": 1,
        }
        return {"JAX": create_runner({}), "JAX, in a CUDA graph": create_runner(graph_options)}


class Torch:
    def __init__(self):
        import torch

        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        torch.set_grad_enabled(False)
        self._torch, self._functions = torch, torch.nn.functional
        self.tanh, self.sigmoid, self.relu, self.where = torch.tanh, torch.sigmoid, torch.relu, torch.where
        self.gelu, self.swap_axes = self._functions.gelu, torch.transpose
        self.attend = self._functions.scaled_dot_product_attention

    def constant(self, value):
        return self._torch.as_tensor(value, device="cuda")

    def zeros(self, shape, dtype):
        return self._torch.zeros(shape, dtype=getattr(self._torch, dtype), device="cuda")

    def linear(self, x, weights, bias):
        return self._functions.linear(x, weights.T, bias)

    def argmax(self, x):
        return x.argmax(-1)

    def take(self, table, indices):
        return self._functions.embedding(indices, table)

    def layer_norm(self, x, scale, bias):
        return self._functions.layer_norm(x, scale.shape, scale, bias)

    def update_cache(self, cache, row, position):
        return cache.index_copy_(2, position.reshape(1), row)

    def convert_images(self, images):
        return images

    def conv(self, x, filters, bias, stride):
        return self._functions.conv2d(x, filters, bias, stride, filters.shape[-1] // 2)

    def max_pool(self, x):
        return self._functions.max_pool2d(x, 3, 2, 1)

    def average_positions(self, x):
        return x.mean((2, 3))

    def create_runners(self, workload):
        weights = {
            name: self.constant(np.ascontiguousarray(x.transpose(3, 2, 0, 1) if x.ndim == 4 else x))
            for name, x in workload.weights.items()
        }

        pinned = [self._torch.from_numpy(x).pin_memory() for x in workload.inputs]

        def begin(inputs):
            sources = zip(pinned, map(self._torch.from_numpy, inputs), strict=True)
            inputs = tuple(staging.copy_(x).cuda(non_blocking=True) for staging, x in sources)
            return workload.begin(self, weights, *inputs) if workload.step else inputs

        def step(state):
            return workload.step(self, weights, state) if workload.step else workload.begin(self, weights, *state)

        def run(step, inputs):
            state = step(begin(inputs))
            while workload.step and state[-1].item():
                state = step(state)
            return state[0].cpu().numpy()

        with _serialize_autotuning(workload):
            run(step, workload.inputs)
        compiled = self._torch.compile(step, fullgraph=True)
        graphed = self._capture_graph(compiled, begin(workload.inputs), is_loop=bool(workload.step))
        steps = {"PyTorch": step, "PyTorch, compiled": compiled, "PyTorch, compiled into a CUDA graph": graphed}
        return {name: functools.partial(run, step) for name, step in steps.items()}

    def _capture_graph(self, step, static_state, is_loop):
        """Return `step` as the replay of a CUDA graph, in which a loop's state stays at fixed addresses."""

        def assign_state(state):
            for target, source in zip(static_state, state, strict=True):
                if source is not target:
                    target.copy_(source)

        for _ in range(3):
            step(static_state)
        with self._torch.cuda.graph(graph := self._torch.cuda.CUDAGraph()):
            results = step(static_state)
            if is_loop:
                assign_state(results)

        def replay(state):
            if state is not static_state:
                assign_state(state)
            graph.replay()
            return static_state if is_loop else results

        return replay


FRAMEWORKS = {"nnrt": Nnrt, "torch": Torch, "jax": Jax}
