"""Runtimes with several devices: outputs, fallback after a device failure, and the plan's device assignments."""

import subprocess
import sys

import numpy as np
import onnx.parser
import pytest

import nnrt
from nnrt import ops
from nnrt.devices import CpuDevice, OnnxRuntimeDevice
from nnrt.devices.onnxruntime import import_onnxruntime
from nnrt.frontends.onnx.unsupported_nodes import emit_unsupported_node
from tests.reference import run_model
from tests.support import ROOT, SHARED, assert_outputs_close, generate_normal
from tests.synthetic_devices import (
    SyntheticDevice,
    create_random_devices,
    generate_random_inputs,
    generate_random_model,
)

pytestmark = pytest.mark.filterwarnings("error")
X = generate_normal(6)


def list_step_devices(runtime):
    return [step.device for step in runtime.plan().steps]


@pytest.mark.parametrize("seed", range(100, 112))
def test_partitioned_random_graphs_match_reference(seed):
    model = generate_random_model(seed)
    runtime = nnrt.Runtime(model, devices=create_random_devices(seed, uses_runtime=seed % 2), threads=1)
    for inputs in map(generate_random_inputs, range(seed, seed + 3)):
        assert_outputs_close(runtime.execute(inputs), run_model(model, inputs), 1e-4)


@pytest.mark.parametrize("seed", range(200, 206))
def test_random_graphs_on_onnx_runtime_match_reference(seed):
    model = generate_random_model(seed)
    runtime = nnrt.Runtime(model, devices=[OnnxRuntimeDevice()], threads=1)
    for inputs in map(generate_random_inputs, range(seed, seed + 3)):
        assert_outputs_close(runtime.execute(inputs), run_model(model, inputs), 1e-4)
    assert list_step_devices(runtime) == ["onnxruntime"]


@pytest.mark.parametrize("name", ["kv_decode.onnx", "rnnt_greedy.tflite", "early_exit_dynamo.onnx"])
def test_shared_models_on_other_devices_match_cpu(name):
    if not (path := SHARED / "models" / name).exists():
        pytest.skip("the shared models are absent")
    stored = np.load(f"{path}.npz")
    inputs = [stored[f"in_{index}"] for index in range(len(stored))]
    expected = nnrt.Runtime(path, threads=1).execute(inputs)
    for devices in ([OnnxRuntimeDevice()], create_random_devices(1, uses_runtime=True)):
        assert_outputs_close(nnrt.Runtime(path, devices=devices, threads=1).execute(inputs), expected, 2e-4)


@pytest.mark.parametrize("seed", [1, 3])
def test_quantized_outputs_are_independent_of_partitioning(seed):
    if not (path := SHARED / "models/mobilenet_v2_u8.tflite").exists():
        pytest.skip("the shared models are absent")
    image = np.random.default_rng(0).integers(0, 256, (1, 224, 224, 3), np.uint8)
    runtime = nnrt.Runtime(path, devices=create_random_devices(seed, uses_runtime=True), threads=1)
    assert_outputs_close(runtime.execute(image), nnrt.Runtime(path, threads=1).execute(image))


def test_data_dependent_step_sizes_propagate_to_cpu():
    def compute_outputs(x):
        selected = x[x > 0]
        return (
            ops.exp(ops.concat([selected, selected, x])),
            ops.exp(ops.outer(selected, selected)),
            ops.exp(x[: x.argmax()]),
        )

    model = nnrt.trace(compute_outputs, X)
    runtime = nnrt.Runtime(model, devices=[SyntheticDevice("device", 0.1, exp=None), CpuDevice()])
    for x in (X, -X, -abs(X)):
        assert_outputs_close(runtime.execute(x), run_model(model, [x]))
    assert list_step_devices(runtime) == ["device", "cpu"]


class FaultyDevice(SyntheticDevice):
    """Supports sin and cos, and applies `fault` to their results. If `fault` is None, `prepare` raises."""

    def __init__(self, fault):
        super().__init__("faulty", sin=0.1, cos=0.1)
        self.fault = fault

    def prepare(self, model):
        if self.fault is None:
            raise MemoryError("out of memory")
        run = super().prepare(model)
        return lambda arrays: self.fault(run(arrays))


FAULTS = {
    "out of memory": None,
    "division by zero": lambda results: 1 / 0,
    "float64": lambda results: [results[0].astype(np.float64)],
    r"\(2,\)": lambda results: [results[0][:2]],
    "sequence of 1": lambda results: None,
}
TWO_STEPS = nnrt.trace(lambda x: ops.cos(ops.exp(ops.sin(x))), nnrt.TensorSpec(shape=(None,)))


@pytest.mark.parametrize("cause", FAULTS)
def test_failing_device_falls_back_to_cpu_with_one_warning(cause):
    device = FaultyDevice(FAULTS[cause])
    runtime = nnrt.Runtime(TWO_STEPS, devices=[device, CpuDevice()])
    with pytest.warns(RuntimeWarning, match=f"'faulty'.*{cause}") as caught:
        for x in (X, -X, X[:4]):
            assert_outputs_close(runtime.execute(x), [np.cos(np.exp(np.sin(x)))])
    assert len(caught) == 1
    assert device.call_count == (4 if device.fault else 0)  # Once for each step of the two plans.


@pytest.mark.parametrize("cause", FAULTS)
def test_failure_without_fallback_names_device_and_step(cause):
    runtime = nnrt.Runtime(TWO_STEPS, devices=[FaultyDevice(FAULTS[cause]), SyntheticDevice("other", 1.0)])
    with pytest.raises(nnrt.ExecutionError, match=f"'faulty'.*step 'test_devices.py.*{cause}"):
        runtime.execute(X)


@pytest.mark.parametrize(
    "function", [lambda x: ops.concat([x[x > 0], x[x > 0]]), lambda x: ops.sin(x)[: x.argmax() + 1]]
)
def test_inconsistent_derived_size_is_device_failure(function):
    model = nnrt.trace(lambda x: ops.exp(function(x)), X)
    device = FaultyDevice(lambda results: [*results[:-1], results[-1][1:]])
    device.default, device.costs = 0.1, {"exp": None}
    with pytest.warns(RuntimeWarning, match=r"'faulty'.*expected shape"):
        assert_outputs_close(nnrt.Runtime(model, devices=[device, CpuDevice()]).execute(X), run_model(model, [X]))
    with pytest.raises(nnrt.ExecutionError, match=r"'faulty'.*expected shape"):
        nnrt.Runtime(model, devices=[device, SyntheticDevice("other", 1.0)]).execute(X)


def test_step_output_has_a_derived_size_and_defines_another():
    def repeat_rows(x):
        def append_rows(state):
            return ops.concat([state[0], state[0]]), state[1] + 1

        rows, _ = nnrt.while_loop(lambda state: state[1] < 2, append_rows, (x[:, x[0] > 0][:, :3], 0))
        return rows, rows[-20:]

    x = generate_normal(9, 7)
    expected = np.tile(x[:, x[0] > 0][:, :3], (4, 1))
    runtime = nnrt.Runtime(nnrt.trace(repeat_rows, x), devices=[SyntheticDevice("device", 0.1)])
    assert_outputs_close(runtime.execute(x), [expected, expected[-20:]])


@pytest.mark.parametrize("device", [SyntheticDevice("device", 0.1), OnnxRuntimeDevice(cost=0.0, name="device")])
def test_invalid_input_is_not_reported_as_device_failure(device):
    table = generate_normal(1 << 17)
    runtime = nnrt.Runtime(
        nnrt.trace(lambda x, i: ops.exp(x)[i], table, np.int64([0, 1])), devices=[device, CpuDevice()]
    )
    with pytest.raises(nnrt.ExecutionError, match="index 999999 is out of range"):
        runtime.execute([table, [0, 999999]])
    assert list_step_devices(runtime) == ["device"]


def test_device_inputs_are_read_only_views():
    received, device = [], SyntheticDevice("device", sin=0.1)
    device.prepare = lambda model: lambda arrays: received.extend(arrays) or [np.sin(arrays[0])]
    nnrt.Runtime(nnrt.trace(lambda x: ops.sin(x), X), devices=[device]).execute(X)
    assert np.shares_memory(received[0], X) and not received[0].flags.writeable


def test_plan_shows_devices_and_reasons():
    model = nnrt.trace(lambda x: nnrt.fori_loop(0, 3, lambda _, x: ops.exp(ops.sin(x)), x), X)
    runtime = nnrt.Runtime(model, devices=[SyntheticDevice("sine", sin=0.1), CpuDevice()])
    assert list_step_devices(runtime)[-4:] == [None, "sine", "cpu", None]
    assert "sine does not support exp" in " ".join(str(runtime.plan()).split())


def make_contrib_loop_model(node):
    return onnx.parser.parse_model(f"""
        <ir_version: 8, opset_import: ["": 15, "com.microsoft": 1]>
        main (float[n, 3, 3] x, int64 count) => (float[n, 3, 3] y) {{
            y = Loop(count, "", x) <body = body (int64 i, bool go, float[n, 3, 3] a) => (bool on, float[n, 3, 3] d) {{
                on = Identity(go)
                b = Tanh(a)
                {node}
                d = Add(a, c)
            }}>
        }}""").SerializeToString()


@pytest.mark.parametrize(
    "node",
    [
        "c = com.microsoft.Trilu<upper = 0>(b)",
        "c = com.microsoft.Inverse(b)",
        "flat = Constant<value_ints = [-1]>() e = Reshape(b, flat) f, g, h = com.microsoft.Unique(e) c = ReduceMean(f)",
    ],
)
def test_onnx_runtime_receives_only_unsupported_operator(node):
    source = make_contrib_loop_model(node)
    with pytest.raises(nnrt.UnsupportedError, match=r"com\.microsoft.*OnnxRuntimeDevice"):
        nnrt.Runtime(source)
    both, alone = (nnrt.Runtime(source, devices=[*cpu, OnnxRuntimeDevice()]) for cpu in ([CpuDevice()], []))
    with pytest.raises(nnrt.UnsupportedError, match=r"com\.microsoft.*OnnxRuntimeDevice"):
        nnrt.Runtime(source, devices=[CpuDevice()]).execute([generate_normal(1, 3, 3), 1])
    for count in (1, 2):
        inputs = {"x": generate_normal(count, 3, 3) + 3 * np.eye(3, dtype=np.float32), "count": np.array(3)}
        expected = import_onnxruntime().InferenceSession(source).run(None, inputs)
        assert_outputs_close(both.execute(inputs), expected, 1e-3)
        assert_outputs_close(alone.execute(inputs), expected, 1e-3)
    calls = [call.kernel for step in both.plan().steps if step.device == "onnxruntime" for call in step.calls]
    assert len(calls) == 1 and calls[0] in node


def test_missing_provider_warns_and_falls_back():
    model = nnrt.trace(lambda x: x @ x, generate_normal(256, 256))
    with pytest.warns(RuntimeWarning, match="no AbsentExecutionProvider"):
        runtime = nnrt.Runtime(model, devices=[OnnxRuntimeDevice(["AbsentExecutionProvider"]), CpuDevice()])
    assert list_step_devices(runtime) == ["cpu"]


def test_loop_timeout_applies_on_onnx_runtime():
    model = nnrt.trace(lambda x: nnrt.while_loop(lambda x: x < 2, ops.sin, x), 0.5)
    with pytest.raises(nnrt.DeadlineError, match="loop_timeout"):
        nnrt.Runtime(model, devices=[OnnxRuntimeDevice()], loop_timeout=0.02).execute([0.5])


def test_importing_nnrt_does_not_import_onnx_runtime():
    script = "import sys, nnrt; nnrt.devices.OnnxRuntimeDevice; sys.exit('onnxruntime' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=False).returncode == 0


@pytest.mark.parametrize("devices", [[], ["cpu"], [CpuDevice]])
def test_invalid_device_list_raises(devices):
    with pytest.raises(nnrt.InputError, match="devices must be"):
        nnrt.Runtime(TWO_STEPS, devices=devices).execute(X)


def make_single_node_model(node, opsets):
    return onnx.parser.parse_model(
        f"<ir_version: 8, opset_import: [{opsets}]> main (float[2, 3] x) => (float[2, 3] y) {{ a = Exp(x) {node} }}"
    )


def test_unknown_operator_raises_unsupported_error():
    source = make_single_node_model("y = unknown.Operator(a)", '"": 15, "unknown": 1').SerializeToString()
    with pytest.raises(nnrt.UnsupportedError, match=r"unknown\.Operator"):
        nnrt.Runtime(source, devices=[CpuDevice(), OnnxRuntimeDevice()])


def test_custom_device_claims_operator_by_name():
    device = SyntheticDevice("device")
    device.cost = lambda operation, _: 1.0 if operation.attributes.get("name") == "unknown.Operator" else None
    device.prepare = lambda model: lambda arrays: [arrays[0] * 2]
    source = make_single_node_model("y = unknown.Operator(a)", '"": 15, "unknown": 1').SerializeToString()
    x = X.reshape(2, 3)
    assert_outputs_close(nnrt.Runtime(source, devices=[CpuDevice(), device]).execute(x), [2 * np.exp(x)])


@pytest.mark.parametrize(
    ("node", "opsets"),
    [
        ('y = ai.onnx.ml.Normalizer<norm = "L1">(a)', '"": 13, "ai.onnx.ml": 1'),
        ("y = Softmax<axis = 0>(a)", '"": 11'),  # Later opsets changed its semantics.
        ("y = Swish(a)", '"": 24'),
    ],
)
def test_delegated_operator_keeps_its_opset_semantics(node, opsets):
    proto, x = make_single_node_model(node, opsets), X.reshape(2, 3)
    versions = {opset.domain: opset.version for opset in proto.opset_import}
    model = nnrt.trace(lambda x: emit_unsupported_node(proto.graph.node[1], versions, [ops.exp(x)]), x)
    expected = import_onnxruntime().InferenceSession(proto.SerializeToString()).run(None, {"x": x})
    assert_outputs_close(nnrt.Runtime(model, devices=[OnnxRuntimeDevice()]).execute(x), expected)
