"""Tests `InferenceSession`'s output selection, shape inference, exceptions, profiling and initializer options."""

import json
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

import nnrt
from nnrt import compat
from nnrt.compat import errors
from tests.compat.scenarios import assert_results_match, compare_with_peer, get_error_type, parse_onnx
from tests.support import generate_normal

BRANCHES = parse_onnx("""
    main (float[n, 2] x, int64[1] i, bool c) => (float[n, 2] y, float[1, 2] z, float[n, 2] w) {
        [negate] y = Neg(x)
        z = Gather(x, i)
        s = Sin(x)
        w = If(c) <then_branch = a () => (t) { t = Abs(s) }, else_branch = b () => (e) { e = Exp(s) }>
    }""").SerializeToString()
FEED = {"x": generate_normal(3, 2), "i": np.array([1]), "c": np.array(True)}
BIAS, X = generate_normal(2), {"x": np.ones(2, "f4")}


def save_external_model(directory):
    model = parse_onnx("main (float[2] x) => (float[2] y) { y = Add(x, bias) }")
    model.graph.initializer.append(onnx.numpy_helper.from_array(BIAS, "bias"))
    onnx.save(model, directory / "m.onnx", save_as_external_data=True, location="bias.bin", size_threshold=0)
    return directory / "m.onnx"


def test_subsets_of_outputs_match_onnxruntime(monkeypatch):
    monkeypatch.setattr("nnrt.compat.session._MAX_OUTPUT_SUBSETS", 2)

    def run_scenario(ort):
        session = ort.InferenceSession(BRANCHES)
        for names in (["w"], ["z", "y"], ["y", "z", "y"], ["w", "z"], ["w", "z", "y"], ["w"]):
            yield session.run(names, FEED)

    compare_with_peer(run_scenario, onnxruntime)


def test_outputs_that_are_not_requested_are_not_computed():
    session, feed = compat.InferenceSession(BRANCHES), {**FEED, "i": np.array([9])}
    assert_results_match(session.run(["y"], feed), [-FEED["x"]])
    with pytest.raises(compat.Fail, match="out of range"):
        session.run(["y", "z"], feed)


def test_a_cached_session_neither_parses_nor_plans(tmp_path, monkeypatch):
    monkeypatch.setenv("NNRT_CACHE_DIR", str(tmp_path))

    def run_subsets():
        session = compat.InferenceSession(BRANCHES)
        return [session.run(names, FEED) for names in (None, ["y"], ["w"])]

    expected = run_subsets()
    with monkeypatch.context() as patch:
        patch.delattr("nnrt.frontends.dispatch.read_model")
        assert_results_match(run_subsets(), expected)
    assert_results_match(compat.InferenceSession(BRANCHES).run(["z"], FEED), [FEED["x"][1:2]])


def test_unknown_output_sizes_are_inferred():
    model = parse_onnx("""
        main (float[n, 3] x) => (float[] a, float[?, ?] b, float[n, width] c, int64[2, count] d) {
            a = Neg(x)  b = Transpose(x)  c = Concat<axis = 1>(x, x)  d = NonZero(x)
        }""")

    def run_scenario(ort):
        yield [output.shape for output in ort.InferenceSession(model.SerializeToString()).get_outputs()]

    compare_with_peer(run_scenario, onnxruntime)


def test_failures_raise_the_exception_classes_of_onnxruntime(tmp_path):
    terminated = {}
    for ort in (compat, onnxruntime):
        terminated[ort] = ort.RunOptions()
        terminated[ort].terminate = True
    invalid_graph = parse_onnx("main (float[2] x) => (float[2] y) { y = Neg(x, x) }").SerializeToString()
    calls = [
        lambda ort: ort.InferenceSession(tmp_path / "absent.onnx"),
        lambda ort: ort.InferenceSession(b"not a model"),
        lambda ort: ort.InferenceSession(invalid_graph),
        lambda ort: ort.InferenceSession(BRANCHES).run(["absent"], FEED),
        lambda ort: ort.InferenceSession(BRANCHES).run(None, {**FEED, "x": np.ones(2, "f4")}),
        lambda ort: ort.InferenceSession(BRANCHES).run(None, FEED, terminated[ort]),
    ]
    for call in calls:
        with pytest.raises(nnrt.Error) as caught:
            call(compat)
        with pytest.raises(getattr(onnxruntime.capi._pybind_state, caught.typename)):
            call(onnxruntime)
    unknown_operator = parse_onnx("main (float[2] x) => (float[2] y) { y = Unknown(x) }").SerializeToString()
    with pytest.raises(errors.NotImplemented, match="Unknown"):
        compat.InferenceSession(unknown_operator)


def test_profile_has_the_events_of_each_run(tmp_path):
    def run_scenario(ort):
        options = ort.SessionOptions()
        options.enable_profiling, options.profile_file_prefix = True, str(tmp_path / ort.__name__)
        session = ort.InferenceSession(BRANCHES, options)
        yield [session.run(None, FEED) for _ in range(2)], session.get_profiling_start_time_ns() > 0
        path = session.end_profiling()
        events = json.loads(Path(path).read_text())
        yield path.startswith(options.profile_file_prefix), session.end_profiling(), session.run(None, FEED)
        yield {key for event in events for key in event} == {"cat", "pid", "tid", "dur", "ts", "ph", "name", "args"}
        yield [event["args"]["op_name"] for event in events if event["name"] == "negate_kernel_time"]
        runs = [event for event in events if event["name"] == "model_run"]
        nodes = [event for event in events if event["cat"] == "Node"]
        yield len(runs), all(any(0 <= node["ts"] - run["ts"] <= run["dur"] for run in runs) for node in nodes)

    compare_with_peer(run_scenario, onnxruntime)


def test_initializers_can_be_supplied_in_memory(tmp_path):
    path, bias = save_external_model(tmp_path), np.float32([5, 7])
    data = bias.tobytes()

    def run_scenario(ort):
        value = ort.OrtValue.ortvalue_from_numpy(bias)
        for source, method, arguments in (
            (path, "add_initializer", ("bias", value)),
            (path.read_bytes(), "add_external_initializers", (["bias"], [value])),
            (path.read_bytes(), "add_external_initializers_from_files_in_memory", (["bias.bin"], [data], [8])),
        ):
            options = ort.SessionOptions()
            getattr(options, method)(*arguments)
            yield ort.InferenceSession(source, options).run(None, X)

    compare_with_peer(run_scenario, onnxruntime)
    options = compat.SessionOptions()
    options.add_initializer("bias", compat.OrtValue.ortvalue_from_numpy(np.ones(3, "f4")))
    with pytest.raises(compat.InvalidArgument, match=r"'bias': expected float32 of shape \(2,\)"):
        compat.InferenceSession(path, options)


def test_optimized_model_file_is_independent_of_the_original(tmp_path):
    options = compat.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    compat.InferenceSession(save_external_model(tmp_path), options)
    (tmp_path / "bias.bin").unlink()
    assert_results_match(onnxruntime.InferenceSession(options.optimized_model_filepath).run(None, X), [BIAS + 1])


def test_options_and_private_attributes_match_onnxruntime(tmp_path):
    path = save_external_model(tmp_path)

    def run_scenario(ort):
        options, run_options = ort.SessionOptions(), ort.RunOptions()
        yield (
            get_error_type(options.get_session_config_entry, "a"),
            get_error_type(run_options.get_run_config_entry, "a"),
        )
        yield len({options, run_options}), options.has_providers()
        options.add_provider_for_devices(ort.get_ep_devices(), {})
        session = ort.InferenceSession(path, options)
        run_options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        yield [session.run(None, X, run_options) for _ in range(2)]
        yield session._model_path, session._model_bytes, session._providers, session._provider_options
        yield str(session.get_inputs()[0]), ort.get_all_providers(), options.has_providers()

    compare_with_peer(run_scenario, onnxruntime)


def test_strings_and_maps_match_onnxruntime():
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["" : 17, "ai.onnx.ml" : 3]>
        main (string[n] s, float[n, 2] x) => (int64[n] code, string[n] name, seq(map(string, float)) scores) {
            code = ai.onnx.ml.LabelEncoder<keys_strings = ["a", "b"], values_int64s = [1, 2]>(s)
            name = ai.onnx.ml.LabelEncoder<keys_int64s = [1, 2], values_strings = ["one", "two"]>(code)
            scores = ai.onnx.ml.ZipMap<classlabels_strings = ["p", "q"]>(x)
        }""")
    model.graph.output[2].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    feed = {"s": np.array(["b", "c"], object), "x": generate_normal(2, 2)}

    def run_scenario(ort):
        session = ort.InferenceSession(model.SerializeToString())
        yield list(map(str, (*session.get_inputs(), *session.get_outputs())))
        for names in (None, ["code"], ["name"], ["scores"]):
            yield [x.tolist() if isinstance(x, np.ndarray) else x for x in session.run(names, feed)]

    compare_with_peer(run_scenario, onnxruntime)


def test_sequences_and_optionals_match_onnxruntime():
    model = parse_onnx("""
        main (seq(float[?]) s, optional(float[2]) o) => (seq(float[?]) t, bool has) {
            t = SequenceErase(s)
            has = OptionalHasElement(o)
        }""")

    def run_scenario(ort):
        session = ort.InferenceSession(model.SerializeToString())
        yield [(value.name, value.type) for value in (*session.get_inputs(), *session.get_outputs())]
        for optional_input in ({}, {"o": None}, {"o": BIAS}):
            yield session.run(["t", "has"], {"s": [generate_normal(3), BIAS], **optional_input})

    compare_with_peer(run_scenario, onnxruntime)
