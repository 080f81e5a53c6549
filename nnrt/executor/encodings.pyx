"""The conversions between tensors and Python's strings and dicts that touch every element.

A string is its index in the model's strings. `unknown` numbers the other strings of one call, which follow those.
"""

cimport numpy as cnp
from cpython.dict cimport PyDict_GetItem
from cpython.object cimport PyObject
from cpython.ref cimport Py_INCREF, Py_XDECREF

from nnrt.errors import ExecutionError

from nnrt.kernels.abi cimport index_t

cnp.import_array()


cdef inline object _allocate_like(cnp.ndarray array, int type_number):
    return cnp.PyArray_SimpleNew(cnp.PyArray_NDIM(array), cnp.PyArray_DIMS(array), type_number)


def encode_strings(dict indices, cnp.ndarray strings, dict unknown):
    """Return the index of each element of the dense object array `strings`. As in ONNX Runtime, `str` converts it."""
    cdef cnp.ndarray result = _allocate_like(strings, cnp.NPY_INT64)
    cdef PyObject** items = <PyObject**>cnp.PyArray_DATA(strings)
    cdef index_t* encoded = <index_t*>cnp.PyArray_DATA(result)
    cdef PyObject* entry
    cdef index_t i
    for i in range(cnp.PyArray_SIZE(strings)):
        item = <object>items[i] if items[i] != NULL else None
        if type(item) is not str:
            item = item.decode(errors="backslashreplace") if isinstance(item, bytes) else str(item)
        entry = PyDict_GetItem(indices, item)
        encoded[i] = unknown.setdefault(item, len(indices) + len(unknown)) if entry == NULL else <object>entry
    return result


def decode_strings(tuple strings, cnp.ndarray indices, dict unknown):
    """Return an object array of the strings at the dense int64 `indices`."""
    cdef cnp.ndarray result = _allocate_like(indices, cnp.NPY_OBJECT)
    cdef PyObject** items = <PyObject**>cnp.PyArray_DATA(result)
    cdef const index_t* encoded = <const index_t*>cnp.PyArray_DATA(indices)
    cdef tuple others = tuple(unknown)
    cdef index_t i, index, known_count = len(strings)
    for i in range(cnp.PyArray_SIZE(indices)):
        index = encoded[i]
        if not 0 <= index < known_count + len(others):
            raise ExecutionError(f"string index {index} is out of range")
        item = strings[index] if index < known_count else others[index - known_count]
        Py_INCREF(item)
        Py_XDECREF(items[i])
        items[i] = <PyObject*>item
    return result


def decode_maps(dict columns, cnp.ndarray scores, dict unknown):
    """Return a dict for each row of the dense float32 `scores`. `columns` maps each key to its column."""
    if cnp.PyArray_NDIM(scores) > 2:
        return [decode_maps(columns, matrix, unknown) for matrix in scores]
    cdef const float* values = <const float*>cnp.PyArray_DATA(scores)
    cdef list maps = []
    cdef dict row_map
    cdef index_t row, column
    for row in range(cnp.PyArray_DIM(scores, 0)):
        row_map = columns.copy()  # A copy has its final size and its keys, so no insertion is needed.
        for key, column in columns.items():
            row_map[key] = values[row * cnp.PyArray_DIM(scores, 1) + column]
        maps.append(row_map)
    return maps
