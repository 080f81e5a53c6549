"""Directories, configurations, the plan cache and invalid requests."""

import json

import onnx
import pytest

import nnrt
from nnrt.generation.directory import read_directory
from nnrt.generation.options import Options, resolve_options
from tests.generation.networks import CONTEXT_LENGTH, write_directory
from tests.generation.reference import generate_reference
from tests.support import run_python
from tests.synthetic_devices import SyntheticDevice


def test_cached_start_applies_the_configuration_without_the_planner(tmp_path):
    directory = write_directory(tmp_path / "model", "separate-encoder")
    assert nnrt.Generator(directory, cache_dir=tmp_path / "cache").plan_count == 3
    config = {"max_new_tokens": 5, "num_beams": 2, "suppress_tokens": [1, 2, 3]}
    prefix = {"forced_decoder_ids": [[1, None], [2, 9]], "lang_to_id": {"a": 6, "b": 7}, "no_timestamps_token_id": 4}
    (directory / "generation_config.json").write_text(json.dumps(config | prefix | {"decoder_start_token_id": 0}))
    others = [token for token in range(24) if token not in (6, 7)]
    (language,) = generate_reference([3, 1], "encoder", max_new_tokens=1, suppress_tokens=others)
    expected = generate_reference([3, 1], "encoder", decoder_input_ids=[0, language, 9, 4], **config)
    run_python(f"""
import sys, nnrt
generator = nnrt.Generator({str(directory)!r}, cache_dir={str(tmp_path / "cache")!r})
assert generator.generate([3, 1]) == {expected}
assert generator.plan_count == 0
assert not {{"nnrt.planner.pipeline", "nnrt.frontends.onnx", "nnrt.tracing"}} & set(sys.modules)
""")


def test_device_that_claims_every_operation_leaves_the_stores_to_the_cpu(tmp_path):
    device = SyntheticDevice("all", 0.0)
    device.crossing_cost = 0
    generator = nnrt.Generator(write_directory(tmp_path, "recurrent"), devices=[device, nnrt.devices.CpuDevice()])
    for options in ({"max_new_tokens": 4}, {"max_new_tokens": 4, "num_beams": 2}):
        assert generator.generate([3, 1], **options) == generate_reference([3, 1], "recurrent", **options)
    assert device.call_count


def test_configuration_gives_defaults_and_none_of_its_options_is_ignored(tmp_path):
    search = {"typical_p": 0.5, "max_length": 6, "eos_token_id": [3, 99], "past_present_share_buffer": True}
    config = read_directory(write_directory(tmp_path, "genai", **search), None, None).generation_config
    with pytest.raises(nnrt.UnsupportedError, match=r"typical_p=0\.5"):
        resolve_options(config, {}, 24)
    assert resolve_options(config, {"typical_p": None}, 24) == Options(max_length=6, eos_token_id=(3,))


@pytest.mark.parametrize(
    ("names", "arguments", "decoder", "encoder"),
    [
        ("model_q4 model model_fp16", {}, "model", None),
        ("model_q4 model model_fp16", {"decoder": "model_q4.onnx"}, "model_q4", None),
        ("custom", {}, "custom", None),
        (
            "decoder_model decoder_with_past_model decoder_model_merged encoder_model",
            {},
            "decoder_model_merged",
            "encoder_model",
        ),
        ("decoder_model_merged_q4 encoder_model encoder_model_q4", {}, "decoder_model_merged_q4", "encoder_model_q4"),
        (
            "decoder_model_merged encoder_model encoder_model_q4",
            {"encoder": "onnx/encoder_model_q4.onnx"},
            "decoder_model_merged",
            "encoder_model_q4",
        ),
    ],
)
def test_files_are_chosen_by_name(tmp_path, names, arguments, decoder, encoder):
    (tmp_path / "onnx").mkdir()
    for name in names.split():
        (tmp_path / "onnx" / f"{name}.onnx").touch()
    directory = read_directory(tmp_path, arguments.get("decoder"), arguments.get("encoder"))
    assert (directory.decoder.stem, directory.encoder and directory.encoder.stem) == (decoder, encoder)


def test_invalid_directories_are_rejected(tmp_path):
    with pytest.raises(nnrt.ModelError, match="expected a model's directory"):
        nnrt.Generator(tmp_path / "missing")
    with pytest.raises(nnrt.ModelError, match="no ONNX decoder"):
        nnrt.Generator(tmp_path)
    for name in ("model_q4.onnx", "model_fp16.onnx"):
        (tmp_path / name).touch()
    with pytest.raises(nnrt.InputError, match="several decoders"):
        nnrt.Generator(tmp_path)
    with pytest.raises(nnrt.ModelError, match=r"no decoder 'other\.onnx'"):
        nnrt.Generator(tmp_path, decoder="other.onnx")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(nnrt.ModelError, match=r"config\.json"):
        nnrt.Generator(tmp_path)


def test_error_names_the_input_that_has_no_known_role(tmp_path):
    path = write_directory(tmp_path, "optimum") / "model.onnx"
    model = onnx.load(path)
    model.graph.input.append(onnx.helper.make_tensor_value_info("pixel_values", onnx.TensorProto.FLOAT, (1, 3)))
    onnx.save(model, path)
    with pytest.raises(nnrt.UnsupportedError, match="input 'pixel_values' is unknown"):
        nnrt.Generator(tmp_path)


@pytest.mark.parametrize("layout", ["optimum", "merged-encoder"])
@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ([], {}, "empty"),
        ([24], {}, "token id 24 is outside the vocabulary"),
        ([-1], {}, "token id -1"),
        ([[1, 2]], {}, "one-dimensional"),
        ([1.5], {}, "token ids"),
        ("text", {}, "token ids"),
        ([1] * (CONTEXT_LENGTH + 1), {}, "context is 1200"),
        ([1], {"max_tokens": 3}, "unknown option 'max_tokens'"),
        ([1], {"max_new_tokens": -1}, "max_new_tokens"),
        ([1], {"max_length": 1}, "pass max_new_tokens"),
        ([1], {"num_beams": 0}, "num_beams"),
        ([1], {"num_beams": 10**12}, "memory_bytes"),
        ([1], {"top_p": 1.5}, "top_p"),
        ([1], {"temperature": 0, "do_sample": True}, "temperature"),
        ([1], {"repetition_penalty": float("nan")}, "repetition_penalty"),
        ([1], {"eos_token_id": 99}, "eos_token_id: token id 99"),
        ([1], {"timeout": -1}, "timeout"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_request_is_an_input_error(get_generator, layout, inputs, options, message):
    for method in (get_generator(layout).generate, get_generator(layout).generate_tokens):
        with pytest.raises(nnrt.InputError, match=message):
            method(inputs, **options)


def test_invalid_session_calls_are_input_errors(get_generator):
    with pytest.raises(nnrt.InputError, match="needs them"):
        get_generator("merged-encoder").create_session()
    with pytest.raises(nnrt.InputError, match="no encoder"):
        get_generator("optimum").generate([1], decoder_input_ids=[1])
    session = get_generator("optimum").create_session()
    with pytest.raises(nnrt.InputError, match="from 0 to 0, got 1"):
        session.rewind(1)
    with pytest.raises(nnrt.InputError, match="empty"):
        session.append([])
