"""The scanner of the wire format agrees with protobuf's own encoder, and rejects what is not a message."""

import numpy as np
import onnx
import pytest

from nnrt.frontends.onnx.large_fields import list_large_fields
from tests.support import parametrize_seeds


def list_payloads(data, min_bytes):
    fields = list_large_fields(memoryview(data), 0, len(data), min_bytes)
    return [(tag >> 3, data[payload:end]) for tag, _, payload, end in fields]


@parametrize_seeds
def test_large_payloads_match_the_encoded_values(seed):
    rng = np.random.default_rng(seed)
    strings = [rng.bytes(int(2 ** rng.uniform(0, 15))) for _ in range(8)]
    integers = rng.integers(-(2**63), 2**63 - 1, 5).tolist()
    message = onnx.AttributeProto(name="a", f=1.5, i=-1, ints=integers, floats=[2.0], strings=strings)
    number = onnx.AttributeProto.STRINGS_FIELD_NUMBER
    assert list_payloads(message.SerializeToString(), 128) == [(number, x) for x in strings if len(x) >= 128]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"\x00\x00", "invalid field tag"),
        (b"\x0b", "invalid field tag"),
        (b"\x88\x80\x80\x80\x10\x00", "invalid field tag"),
        (b"\x08", "truncated or overlong varint"),
        (b"\x08" + b"\xff" * 10 + b"\x01", "truncated or overlong varint"),
        (b"\x0a\x02a", "truncated field"),
        (b"\x0a" + b"\xff" * 9 + b"\x01", "truncated field"),
        (b"\x0dabc", "truncated field"),
        (b"\x09abcdefg", "truncated field"),
    ],
)
def test_malformed_message_raises(data, message):
    with pytest.raises(ValueError, match=message):
        list_payloads(data, 128)


def test_empty_message_has_no_fields():
    assert list_payloads(b"", 128) == []
