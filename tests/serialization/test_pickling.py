"""Stored data opens in every later release.

`format_1/` holds what nnrt 0.2.0 (commit 4d07f4e) wrote. Never regenerate it. `pickles.zip` has each case under pickle
protocols 2 to 5. Its paths start with /proc/self/cwd, so they resolve to the working directory.

    saved.onnx       `Model.save` of the function that `compute_step` repeats in NumPy
    external.onnx    the same, with its constants in weights.bin and bias.bin
    stateful.tflite  hidden = x + hidden / 2, total += x from [1, 2], and four seeded uniform values
"""

import copy
import io
import pickle
import pickletools
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import nnrt
from nnrt import TensorSpec
from nnrt.io import pickle_records
from nnrt.serialization import format_1, pickling
from tests.differential.control_flow_programs import RandomProgram
from tests.support import assert_outputs_close, run_python, save_function

FIXTURE_DIRECTORY = Path(__file__).with_name("format_1")
PROTOCOLS = range(2, 6)
WEIGHTS, BIAS = np.linspace(-1, 1, 24, dtype="f4").reshape(6, 4), np.float32([0.1, 0.2, 0.3, 0.4])
STEP_INPUTS = np.ones((1, 6), "f4"), np.zeros((1, 4), "f4"), 2
FRAMES = np.linspace(0, 1, 12, dtype="f4").reshape(3, 1, 4)
TFLITE_INPUT = np.float32([[10, 20]])


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    """It holds the external data but no model file, which a pickle must not need."""
    for name in ("weights.bin", "bias.bin"):
        shutil.copy(FIXTURE_DIRECTORY / name, tmp_path)
    monkeypatch.chdir(tmp_path)


def read_pickle(case, protocol=5):
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "pickles.zip") as archive:
        return archive.read(f"{case}.{protocol}.pickle")


def list_cases():
    with zipfile.ZipFile(FIXTURE_DIRECTORY / "pickles.zip") as archive:
        return sorted({name.partition(".")[0] for name in archive.namelist()})


def list_globals(data):
    """The `module name` pairs in a pickle of protocol 2 or 3."""
    return {argument for opcode, argument, _ in pickletools.genops(data) if opcode.name == "GLOBAL"}


@pytest.fixture(params=[*PROTOCOLS, "current format"])
def load_case(request):
    if request.param in PROTOCOLS:
        return lambda case: pickle.loads(read_pickle(case, request.param))
    return lambda case: pickle.loads(pickle.dumps(pickle.loads(read_pickle(case))))


def compute_step(audio, state, count):
    next_state = np.tanh(audio @ WEIGHTS + BIAS + state)
    return next_state.sum(1) * 2**count, next_state


def check_step(runtime):
    outputs = runtime.execute(STEP_INPUTS)
    assert_outputs_close([outputs["score"], outputs["next"]], compute_step(*STEP_INPUTS))


@pytest.mark.parametrize("name", ["saved.onnx", "external.onnx"])
def test_stored_onnx_file_runs(name):
    check_step(nnrt.Runtime(FIXTURE_DIRECTORY / name))


@pytest.mark.parametrize("case", ["onnx_path", "onnx_bytes", "onnx_model", "external_data"])
def test_stored_runtime_runs(load_case, case):
    check_step(load_case(case))


def test_stored_model_and_outputs_open(load_case):
    check_step(nnrt.Runtime(load_case("model")))
    outputs = load_case("outputs")
    assert_outputs_close([outputs["score"], outputs["next"]], compute_step(*STEP_INPUTS))


def test_stored_runtime_keeps_its_options(load_case):
    runtime = load_case("options")
    check_step(runtime)
    options = runtime._loader.options
    assert (options.threads, options.preference, options.release_gil) == (2, "low_power", False)
    assert list(Path("cache").glob("*.plan"))
    with pytest.raises(nnrt.DeadlineError, match=r"loop_timeout=0\.05 s"):
        runtime.execute([*STEP_INPUTS[:2], 2**62])
    assert load_case("no_loop_timeout")._loader.options.loop_timeout is None


@pytest.mark.parametrize(("case", "device_name"), [("cpu_device", "cpu"), ("onnxruntime_device", "peer")])
def test_stored_runtime_keeps_its_devices(load_case, case, device_name):
    runtime = load_case(case)
    check_step(runtime)
    assert runtime._loader.options.devices[0].name == device_name
    assert {step.device for step in runtime.plan().steps if step.kind == "execution"} == {device_name}


def test_stored_runtime_continues_its_random_sequences(load_case):
    runtime = load_case("seeded")
    assert runtime.variables == {"y/draws": 2, "p/draws": 1}
    expected = np.float32([[0.8172373, 0.5522595, 0.2764609], [0.8344247, 0.839552, 0.61624163]])  # From nnrt 0.2.0.
    assert_outputs_close(runtime.execute([np.zeros(3, "f4"), True]), expected)


@pytest.mark.parametrize(
    "case",
    [
        "tflite_path",
        "tflite_signature",
        "tflite_signature_model",
        "tflite_stream",
        "tflite_unexported_subgraph",
        "tflite_unexported_subgraph_stream",
    ],
)
def test_stored_tflite_state_continues_after_two_calls(load_case, case):
    interpreter = Interpreter(str(FIXTURE_DIRECTORY / "stateful.tflite"))
    interpreter.allocate_tensors()
    expected = []
    for _ in range(3):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], TFLITE_INPUT)
        interpreter.invoke()
        expected.append([interpreter.get_tensor(details["index"]) for details in interpreter.get_output_details()])
    session = load_case(case)
    state = session.state if isinstance(session, nnrt.Stream) else session.variables
    assert_outputs_close([state["hidden"], state["total"]], expected[1][:2])
    assert_outputs_close(session.execute(TFLITE_INPUT), expected[2])
    session.reset()
    assert_outputs_close(session.execute(TFLITE_INPUT), expected[0])


def test_stored_runtime_keeps_its_signature(load_case):
    scale = load_case("tflite_second_signature")
    assert scale.execute(2.0)[0].tolist() == [[42, 84]]
    scale.signature("add").execute(TFLITE_INPUT)
    assert scale.execute(2.0)[0].tolist() == [[62, 124]]


@pytest.mark.parametrize("case", ["stream", "stream_external_data"])
def test_stored_stream_continues_after_two_frames(load_case, case):
    scores, states, context = [], [np.full((1, 4), 0.5, "f4")], np.zeros((1, 2), "f4")
    for frame in FRAMES:
        score, state = compute_step(np.concatenate([context, frame], 1), states[-1], 2)
        scores, states, context = [*scores, score], [*states, state], frame[:, -2:]
    stream = load_case(case)
    assert_outputs_close([stream.state["state"], stream.state["audio"]], [states[2], FRAMES[1, :, -2:]])
    assert_outputs_close(stream.execute(FRAMES[2]), scores[2:])
    stream.reset()
    assert_outputs_close(stream.execute_many(FRAMES), [np.stack(scores)])


def test_format_1_opens_in_a_process_that_has_not_imported_nnrt():
    Path("stream.pickle").write_bytes(read_pickle("stream"))
    code = "import pickle; print(sorted(pickle.load(open('stream.pickle', 'rb')).state))"
    assert run_python(code) == "['audio', 'state']"


def test_migration_lists_every_global_of_format_1():
    referenced = {name for case in list_cases() for name in list_globals(read_pickle(case, 2))}
    listed = {f"{module} {name}" for module, names in format_1.GLOBALS.items() for name in names}
    assert {name for name in referenced if name.startswith("nnrt")} == listed


@pytest.mark.parametrize("case", list_cases())
def test_format_1_needs_none_of_the_original_definitions(case):
    class MigratingUnpickler(pickle.Unpickler):
        def find_class(self, module, name):
            is_own = module.startswith("nnrt")
            return format_1.GLOBALS[module][name] if is_own else super().find_class(module, name)

    migrated, expected = MigratingUnpickler(io.BytesIO(read_pickle(case))).load(), pickle.loads(read_pickle(case))
    assert list(map(type, (migrated, pickle.loads(pickle.dumps(migrated))))) == [type(expected)] * 2


@pytest.mark.parametrize("case", sorted(set(list_cases()) - {"outputs"}))
def test_pickle_references_only_the_public_entry_point(case):
    assert list_globals(pickle.dumps(pickle.loads(read_pickle(case)), 3)) == {"nnrt restore_pickle"}


def test_newer_format_version_is_rejected(monkeypatch):
    stream = pickle.loads(read_pickle("stream"))
    with monkeypatch.context() as patch:
        patch.setattr(pickle_records, "FORMAT_VERSION", 99)
        data = pickle.dumps(stream)
    with pytest.raises(nnrt.UnsupportedError, match=r"format version 99.*Upgrade"):
        pickle.loads(data)


def test_model_built_in_code_unpickles_only_in_the_same_release(monkeypatch):
    data = pickle.dumps(nnrt.Runtime(nnrt.trace(lambda x: x + 1, nnrt.TensorSpec(shape=()))))
    assert pickle.loads(data).execute(1.0)[0] == 2
    monkeypatch.setattr(pickling, "__version__", "99.0")
    with pytest.raises(nnrt.UnsupportedError, match=r"Model\.save"):
        pickle.loads(data)


@pytest.mark.parametrize("name", ["weights.bin", "bias.bin"])
@pytest.mark.parametrize("cache_dir", [None, "cache"])
def test_unpickling_detects_changed_external_data(name, cache_dir):
    path = shutil.copy(FIXTURE_DIRECTORY / "external.onnx", ".")
    check_step(nnrt.Runtime(path, cache_dir=cache_dir))
    runtime = nnrt.Runtime(path, cache_dir=cache_dir)
    pickles = [pickle.dumps(instance) for instance in (runtime, runtime.stream(), nnrt.load(path))]
    check_step(pickle.loads(pickles[0]))
    (-np.fromfile(name, "f4")).tofile(name)
    nnrt.Runtime(path, cache_dir=cache_dir).execute(STEP_INPUTS)  # The cache now matches the changed file.
    for data in (*pickles, pickle.dumps(runtime)):
        with pytest.raises(nnrt.ModelError, match=f"{name}' differs"):
            pickle.loads(data)


def test_signatures_in_one_pickle_share_variables_but_a_copy_does_not():
    add = pickle.loads(read_pickle("tflite_signature"))
    add, scale = pickle.loads(pickle.dumps((add, add.signature("scale"))))
    copies = copy.copy(scale), copy.deepcopy(scale)
    add.execute(TFLITE_INPUT)
    assert [runtime.execute(1.0)[0].tolist() for runtime in (scale, *copies)] == [[[31, 62]], [[21, 42]], [[21, 42]]]


@pytest.mark.parametrize("symbolic", [False, True])
def test_runtime_of_traced_model_pickles(symbolic):
    for seed in range(1000, 1006):
        program = RandomProgram(seed)
        runtime = pickle.loads(pickle.dumps(nnrt.Runtime(program.build_model(symbolic))))
        assert_outputs_close(
            runtime.execute(program.generate_inputs(3)), program.compute_expected(program.generate_inputs(3)), 1e-3
        )


def test_pickle_contains_model_file(tmp_path):
    path = save_function(lambda x: x + 1, tmp_path / "model.onnx", TensorSpec(shape=()))
    pickles = [pickle.dumps(nnrt.Runtime(source)) for source in (path, nnrt.load(path), path.read_bytes())]
    path.unlink()
    assert [pickle.loads(data).execute(1.0)[0] for data in pickles] == [2, 2, 2]
