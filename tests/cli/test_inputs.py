"""Tests of reading and generating the command line's inputs."""

from pathlib import Path

import numpy as np
import pytest

from nnrt import InputError, Quantization, TensorSpec
from nnrt.cli.inputs import generate_inputs, read_inputs
from tests.support import assert_outputs_close, generate_normal

SPECS = [TensorSpec("x", shape=("n", 3), aliases=("x:0",)), TensorSpec("count", "int32", ())]
X = generate_normal(2, 3)


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("x.npy", X)
    np.save("count.npy", 5)
    np.save("rate=1.npy", np.asfortranarray(X.astype(">f8")))
    np.savez("named.npz", **{"count": 5, "x:0": X})
    np.savez_compressed("numbered.npz", X, 5)


@pytest.mark.parametrize(
    "arguments",
    ["named.npz", "numbered.npz", "x.npy count.npy", "count.npy x=x.npy", "count=5 rate=1.npy", "x=rate=1.npy count=5"],
)
def test_read_inputs_accepts_every_argument_form(arguments):
    arrays = read_inputs(arguments.split(), SPECS)
    assert_outputs_close([arrays["x"], arrays["count"]], [X, np.int32(5)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("named.npz count=1", "specified twice"),
        ("x.npy count.npy x.npy", "too many"),
        ("x=numbered.npz", r"expected one array.*'arr_0', 'arr_1'"),
        ("x=absent.npy", "cannot read 'absent.npy'"),
        ("count=null", "is missing"),
        ("count=4294967296", "does not fit"),
        ("x=[[1],[2,3]]", "not an array"),
    ],
)
def test_read_inputs_describes_invalid_arguments(arguments, message):
    with pytest.raises(InputError, match=message):
        read_inputs(arguments.split(), SPECS)


def test_named_argument_selects_the_only_array_or_that_of_its_name():
    np.savez("single.npz", data=X)
    arrays = read_inputs(["x=single.npz", "count=named.npz"], SPECS)
    assert_outputs_close([arrays["x"], arrays["count"]], [X, np.int32(5)])


def test_truncated_and_pickled_files_are_rejected():
    np.save("pickled.npy", np.array([{}]), allow_pickle=True)
    contents = [Path(name).read_bytes() for name in ("x.npy", "numbered.npz")]
    for data in (
        b"1,2,3\n",
        Path("pickled.npy").read_bytes(),
        *(x[:n] for x in contents for n in range(0, len(x), 13)),
    ):
        Path("bad.npy").write_bytes(data)
        with pytest.raises(InputError, match=r"'bad\.npy'"):
            read_inputs(["bad.npy"], SPECS)


def test_generated_inputs_share_dimensions_with_provided_inputs():
    specs = [
        TensorSpec("mask", "int64", ("n", None)),
        *SPECS,
        TensorSpec("quantized", "int8", ("m", 500), Quantization(0.5)),
        TensorSpec("optional", shape=(1,), optional=True),
    ]
    arrays = generate_inputs(specs, {"x": X}, sizes={"m": 8})
    assert {name: x.shape for name, x in arrays.items()} == {
        "mask": (2, 1),
        "x": (2, 3),
        "count": (),
        "quantized": (8, 500),
    }
    assert (arrays["quantized"].min(), arrays["quantized"].max(), arrays["count"]) == (-128, 127, 1)


def test_seed_determines_generated_values():
    first, repeated, other = (generate_inputs(SPECS, seed=seed)["x"].tolist() for seed in (0, 0, 1))
    assert first == repeated != other


def test_input_of_unknown_rank_requires_a_shape():
    with pytest.raises(InputError, match="--shape"):
        generate_inputs([TensorSpec("x")])
    assert generate_inputs([TensorSpec("x")], shapes={"x": ()})["x"].shape == ()
