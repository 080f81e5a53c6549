"""Locates the large fields of a protobuf message without parsing them, which protobuf's own parser cannot do."""

from libc.stdint cimport uint64_t

cdef enum WireType:
    VARINT = 0
    FIXED_64 = 1
    LENGTH_DELIMITED = 2
    FIXED_32 = 5


cdef uint64_t read_varint(const unsigned char* data, Py_ssize_t* position, Py_ssize_t end) except? 0:
    cdef uint64_t value = 0
    cdef Py_ssize_t start = position[0], index
    for index in range(min(10, end - start)):
        value |= <uint64_t>(data[start + index] & 0x7F) << 7 * index
        if data[start + index] < 0x80:
            position[0] = start + index + 1
            return value
    raise ValueError(f"truncated or overlong varint at offset {start}")


def list_large_fields(const unsigned char[::1] data, Py_ssize_t start, Py_ssize_t end, uint64_t min_bytes):
    """Return (tag, start, payload start, end) for each field of `data[start:end]` with a payload of `min_bytes`.

    Raises ValueError if that range is not a message.
    """
    cdef Py_ssize_t position = start, field_start
    cdef uint64_t tag, length
    assert 0 <= start <= end <= data.shape[0]
    fields = []
    while position < end:
        field_start = position
        tag = read_varint(&data[0], &position, end)
        if tag < 8 or tag >> 32 or tag & 7 not in (VARINT, FIXED_64, LENGTH_DELIMITED, FIXED_32):
            raise ValueError(f"invalid field tag at offset {field_start}")
        length = 8 if tag & 7 == FIXED_64 else 4 if tag & 7 == FIXED_32 else read_varint(&data[0], &position, end)
        if tag & 7 == VARINT:
            continue
        if length > <uint64_t>(end - position):
            raise ValueError(f"truncated field at offset {field_start}")
        position += length
        if length >= min_bytes:
            fields.append((tag, field_start, position - length, position))
    return fields
