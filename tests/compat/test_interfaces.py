"""Runs each scenario on `nnrt.compat` and on ONNX Runtime or LiteRT, and compares the results."""

import pickle
import queue
import threading

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from ai_edge_litert import interpreter as litert

import nnrt
from nnrt import compat
from tests.compat.scenarios import assert_results_match, compare_with_peer, get_error_type
from tests.frontends.tflite.test_control import two_signatures  # noqa: F401
from tests.frontends.tflite.writer import (
    Graph,
    Tensor,
    apply_operator,
    make_constant,
    make_input,
    make_variable,
    write_model,
)
from tests.support import generate_normal

ONNX = onnx.parser.parse_model("""
    <ir_version: 8, opset_import: ["" : 17], producer_name: "maker", domain: "org", doc_string: "Adds.",
     model_version: 3, metadata_props: ["rate" : "16000"]>
    adder (float[batch, 2] x, float[2] bias, int64 trip_count) => (float[batch, 2] y, double[batch, 2] wide)
    <float[2] bias = {1, 2}> {
        y = Loop(trip_count, , x) <body = step (int64 i, bool c, float[batch, 2] a) => (bool d, float[batch, 2] b) {
            d = Identity(c)
            s = Sin(a)
            b = Add(s, bias)
        }>
        wide = Cast<to = 11>(y)
    }""").SerializeToString()
FEED = {"x": generate_normal(3, 2), "trip_count": np.array(2)}


def test_session_run_matches_onnxruntime(tmp_path):
    def run_scenario(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.inter_op_num_threads, options.log_severity_level = 2, 1, 4
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.execution_mode = ort.ExecutionMode.ORT_SEQUENTIAL
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        session = ort.InferenceSession(tmp_path / "m.onnx", sess_options=options, providers=["CPUExecutionProvider"])
        yield session.run(None, FEED)
        yield session.run([], FEED, ort.RunOptions())
        yield session.run(["wide", "y"], {**FEED, "x": [[1.0, 2.0]], "bias": np.float32([5, 6])})
        yield get_error_type(session.run, None, {"x": FEED["x"]})
        yield session.get_session_options().get_session_config_entry("session.intra_op.allow_spinning")
        results = queue.Queue()
        session.run_async(["y"], FEED, lambda *outcome: results.put(outcome), "mine")
        yield results.get(timeout=60)

    (tmp_path / "m.onnx").write_bytes(ONNX)
    compare_with_peer(run_scenario, onnxruntime)


def test_session_metadata_matches_onnxruntime():
    def run_scenario(ort):
        session = ort.InferenceSession(ONNX, providers=["CPUExecutionProvider"])
        for group in (session.get_inputs(), session.get_outputs(), session.get_overridable_initializers()):
            yield [(tensor_info.name, tensor_info.type, tensor_info.shape) for tensor_info in group]
        yield [getattr(session.get_modelmeta(), name) for name in compat.ModelMetadata.__annotations__]
        yield session.get_providers(), session.get_provider_options(), ort.get_device()
        for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
            yield {name: int(value) for name, value in getattr(ort, kind).__members__.items()}

    compare_with_peer(run_scenario, onnxruntime)


def test_terminate_stops_a_run():
    session, options = compat.InferenceSession(ONNX), compat.RunOptions()
    session.run(None, FEED)
    threading.Timer(0.02, setattr, (options, "terminate", True)).start()
    for trip_count in (2**60, 1):
        with pytest.raises(nnrt.ExecutionError, match="cancelled"):
            session.run(None, {**FEED, "trip_count": trip_count}, options)


def test_terminate_stops_an_asynchronous_run():
    options, results = compat.RunOptions(), queue.Queue()
    session = compat.InferenceSession(ONNX)
    session.run_async(None, {**FEED, "trip_count": 2**60}, lambda *outcome: results.put(outcome), None, options)
    options.terminate = True
    assert results.get(timeout=30) == ([], None, "the execution was cancelled")


def test_module_and_session_have_the_names_of_onnxruntime():
    def run_scenario(ort):
        options = ort.SessionOptions()
        options.intra_op_num_threads = -1
        session = ort.InferenceSession(ONNX, options, providers=["CPUExecutionProvider"])
        yield session.run(None, FEED), session.disable_fallback(), session.enable_fallback(), session.end_profiling()
        yield ort.__version__ == ort.get_version_string(), "CPUExecutionProvider" in ort.get_all_providers()
        yield ort.set_default_logger_verbosity(0)

    compare_with_peer(run_scenario, onnxruntime)
    assert callable(compat.load_delegate)


@pytest.mark.parametrize(("method", "key"), [("name", "batch"), ("denotation", "data_batch")])
def test_free_dimension_override_fixes_the_size(method, key):
    text = '<ir_version: 8, opset_import: ["" : 17]> main (float[batch, n] x) => (float[batch, n] y) { y = Neg(x) }'
    model = onnx.parser.parse_model(text)
    model.graph.input[0].type.tensor_type.shape.dim[0].denotation = "DATA_BATCH"

    def run_scenario(ort):
        options = ort.SessionOptions()
        getattr(options, f"add_free_dimension_override_by_{method}")(key, 3)
        session = ort.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        yield (
            session.get_inputs()[0].shape,
            session.get_outputs()[0].shape,
            session.run(None, {"x": generate_normal(3, 2)}),
        )
        with pytest.raises(Exception, match=r"Expected: 3|must have shape"):
            session.run(None, {"x": generate_normal(4, 2)})

    compare_with_peer(run_scenario, onnxruntime)


def test_external_data_is_read_from_the_configured_directory(tmp_path):
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["" : 17]> main (float[2] x) => (float[2] y) { y = Add(x, bias) }'
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(generate_normal(2), "bias"))
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="bias.bin", size_threshold=0)

    def create_session(ort):
        options = ort.SessionOptions()
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(tmp_path))
        return ort.InferenceSession((tmp_path / "m.onnx").read_bytes(), options, providers=["CPUExecutionProvider"])

    feed = {"x": np.ones(2, "f4")}
    expected = create_session(onnxruntime).run(None, feed)
    assert_results_match(create_session(compat).run(None, feed), expected)
    assert_results_match(list(pickle.loads(pickle.dumps(create_session(compat).runtime)).execute(feed)), expected)


def test_set_seed_makes_later_sessions_reproducible(monkeypatch):
    monkeypatch.setattr("nnrt.compat.model_overrides._seed", None)
    source = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17]> main (float[64] x) => (float[64] a, float[64] b, float[64] c)
        <float ratio = {0.5}, bool training = {1}> {
            a = RandomUniformLike(x)
            b = RandomUniformLike(x)
            c = Dropout(x, ratio, training)
        }""").SerializeToString()

    def draw_values(seed):
        compat.set_seed(seed)
        session = compat.InferenceSession(source)
        return [output.tobytes() for _ in range(2) for output in session.run(None, {"x": np.ones(64, "f4")})]

    assert draw_values(1) == draw_values(1)
    assert len({*draw_values(1), *draw_values(2)}) == 12


def test_unimplemented_session_options_are_not_silently_ignored():
    options = compat.SessionOptions()
    options.add_session_config_entry("session.set_denormal_as_zero", "0")
    for key in ("session.set_denormal_as_zero", "session.unknown_key"):
        with pytest.raises(nnrt.UnsupportedError, match=key):
            options.add_session_config_entry(key, "1")


def test_invalid_session_arguments_are_reported():
    with pytest.warns(UserWarning, match="CUDAExecutionProvider"):
        session = compat.InferenceSession(ONNX, providers=[("CUDAExecutionProvider", {}), "CPUExecutionProvider"])
    with pytest.raises(nnrt.Error, match="'z'"):
        session.run(["z"], FEED)
    results = queue.Queue()
    session.run_async(None, {}, lambda *outcome: results.put(outcome), None)
    assert results.get(timeout=60) == ([], None, "input 'x' is missing")
    with pytest.raises(nnrt.Error, match="not a TFLite model"):
        compat.Interpreter(model_content=ONNX)
    with pytest.raises(nnrt.Error, match="not an ONNX model"):
        compat.InferenceSession(build_dense_model())


def build_dense_model(**fields):
    x = make_input(np.zeros((1, 4), "int8"), 0.25, -3, name="quantized", **fields)
    dequantized = apply_operator("DEQUANTIZE", x, out=Tensor(shape=(1, 4)))
    y = apply_operator(
        "FULLY_CONNECTED", dequantized, make_constant(generate_normal(2, 4)), None, out=Tensor(shape=(1, 2), name="y")
    )
    return write_model({"serve": Graph([y, dequantized])})


def generate_int8(*shape):
    return (generate_normal(*shape) * 30).astype("int8")


def test_interpreter_invoke_matches_litert(tmp_path):
    def run_scenario(module):
        interpreter = module.Interpreter(model_path=str(tmp_path / "m.tflite"), num_threads=2)
        yield get_error_type(interpreter.invoke), get_error_type(interpreter.set_tensor, 0, generate_int8(1, 4))
        interpreter.allocate_tensors()
        (source,), (result, _) = interpreter.get_input_details(), interpreter.get_output_details()
        yield source, result, interpreter.get_tensor_details()
        value = generate_int8(1, 4)
        interpreter.set_tensor(source["index"], value)
        value[...] = 0
        interpreter.invoke()
        yield interpreter.get_tensor(result["index"]), interpreter.get_tensor(source["index"])
        interpreter.tensor(source["index"])()[0, 1:] = 9
        interpreter.invoke()
        yield interpreter.tensor(result["index"])().copy(), interpreter.get_tensor(2)
        for invalid_input in (generate_int8(2, 4), generate_normal(1, 4)):
            yield get_error_type(interpreter.set_tensor, source["index"], invalid_input)
        yield (
            get_error_type(interpreter.get_tensor, 99),
            get_error_type(module.Interpreter),
            get_error_type(module.Interpreter, "absent.tflite"),
        )

    (tmp_path / "m.tflite").write_bytes(build_dense_model())
    compare_with_peer(run_scenario, litert)


@pytest.mark.parametrize("signature", [None, (-1, 4)])
def test_any_input_can_be_resized(signature):
    def run_scenario(module):
        interpreter = module.Interpreter(model_content=build_dense_model(signature=signature))
        yield get_error_type(interpreter.resize_tensor_input, 0, [1, 8], strict=True)
        for shape in ((3, 4), (5, 4), (2, 3, 4), (1, 4)):
            interpreter.resize_tensor_input(0, shape)
            yield get_error_type(interpreter.invoke)
            interpreter.allocate_tensors()
            yield interpreter.get_input_details(), interpreter.get_output_details()
            interpreter.set_tensor(0, generate_int8(*shape))
            interpreter.invoke()
            yield [interpreter.get_tensor(tensor_info["index"]) for tensor_info in interpreter.get_output_details()]
        interpreter.resize_tensor_input(0, [1, 3])
        yield get_error_type(interpreter.allocate_tensors)

    compare_with_peer(run_scenario, litert)


def test_a_signature_runner_takes_any_shape():
    def run_scenario(module):
        interpreter = module.Interpreter(model_content=build_dense_model())
        runner = interpreter.get_signature_runner()
        yield interpreter.get_signature_list(), runner.get_input_details(), runner.get_output_details()
        yield runner(in0=generate_int8(1, 4)), runner(in0=generate_int8(6, 4))
        yield (
            get_error_type(runner),
            get_error_type(runner, other=generate_int8(1, 4)),
            get_error_type(interpreter.get_signature_runner, "other"),
        )

    compare_with_peer(run_scenario, litert)


def test_signatures_share_variables(two_signatures):  # noqa: F811
    def run_scenario(module):
        interpreter = module.Interpreter(model_content=two_signatures)
        yield interpreter.get_signature_list(), get_error_type(interpreter.get_signature_runner)
        yield interpreter.get_input_details()
        for name, value in (("add", [5, 6]), ("scale", 3), ("add", [1, 1]), ("scale", 2)):
            yield interpreter.get_signature_runner(name)(in0=np.array(value, "f4"))

    compare_with_peer(run_scenario, litert)


def test_variables_persist_until_reset():
    weights = (generate_normal(3, 2), generate_normal(3, 3), generate_normal(3))
    cell = apply_operator(
        "RNN", make_input(generate_normal(1, 2)), *weights, make_variable((1, 3)), fused_activation_function=4
    )

    def run_scenario(module):
        interpreter = module.Interpreter(model_content=write_model(Graph([cell])))
        interpreter.allocate_tensors()
        for call in range(4):
            if call == 2:
                interpreter.reset_all_variables()
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], generate_normal(1, 2))
            interpreter.invoke()
            yield interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    compare_with_peer(run_scenario, litert)


@pytest.mark.parametrize("preserves_tensors", [False, True])
def test_intermediate_tensors_are_read_after_invoke(preserves_tensors):
    hidden = apply_operator("TANH", make_input(generate_normal(1, 4)), out=Tensor(shape=(1, 4), name="hidden"))
    content = write_model(Graph([apply_operator("NEG", hidden)]))
    interpreter = compat.Interpreter(model_content=content, experimental_preserve_all_tensors=preserves_tensors)
    interpreter.allocate_tensors()
    indices = {details["name"]: details["index"] for details in interpreter.get_tensor_details()}
    source, result = interpreter.get_input_details()[0]["index"], interpreter.get_output_details()[0]["index"]
    interpreter.invoke()
    interpreter.set_tensor(source, generate_normal(1, 4))
    if preserves_tensors:
        assert_results_match(interpreter.get_tensor(indices["hidden"]), np.zeros((1, 4), "f4"))
    else:
        assert get_error_type(interpreter.get_tensor, indices["hidden"]) is ValueError
    for batch_size in (1, 1, 3):
        interpreter.resize_tensor_input(source, (batch_size, 4))
        interpreter.allocate_tensors()
        interpreter.set_tensor(source, x := generate_normal(batch_size, 4) * batch_size)
        interpreter.invoke()
        assert_results_match(interpreter.get_tensor(indices["hidden"]), np.tanh(x))
        assert_results_match(interpreter.get_tensor(result), -np.tanh(x))


def test_reading_an_intermediate_tensor_leaves_variables_unchanged():
    weights = (generate_normal(3, 2), generate_normal(3, 3), generate_normal(3))
    x, state = make_input(generate_normal(1, 2)), make_variable((1, 3))
    cell = apply_operator("RNN", x, *weights, state, out=Tensor(shape=(1, 3), name="cell"))
    content = write_model(Graph([apply_operator("NEG", cell)]))

    def run_scenario(module):
        interpreter = module.Interpreter(model_content=content, experimental_preserve_all_tensors=True)
        interpreter.allocate_tensors()
        indices = {details["name"]: details["index"] for details in interpreter.get_tensor_details()}
        for call in range(4):
            interpreter.set_tensor(interpreter.get_input_details()[0]["index"], np.ones((1, 2), "f4"))
            interpreter.invoke()
            yield interpreter.get_tensor(indices["cell"]) if call else None

    compare_with_peer(run_scenario, litert)


def test_a_complex_intermediate_tensor_has_its_own_type():
    x = generate_normal(1, 8)
    spectrum = apply_operator("RFFT2D", make_input(x), [1, 8], out="complex64")
    interpreter = compat.Interpreter(model_content=write_model(Graph([apply_operator("REAL", spectrum, out="f4")])))
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    (index,) = [details["index"] for details in interpreter.get_tensor_details() if details["dtype"] is np.complex64]
    assert_results_match(interpreter.get_tensor(index), np.fft.rfft(x))
