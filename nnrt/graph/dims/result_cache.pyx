"""Caches the results of pure functions of dimensions during one plan, so that the layers of a model share them.

A result's key is a tuple. The other keys are markers: the symbols, in their order of creation among the results.
"""

import contextlib
import contextvars
import functools

from cpython.contextvars cimport get_value

cdef object MISSING = object()
cdef object active_cache = contextvars.ContextVar("result_cache", default=None)


@contextlib.contextmanager
def cache_arithmetic():
    """Enable the cache within the block. It keeps symbols alive, and so their graph."""
    with active_cache.set({}):
        yield


def memoize_in_plan(function):
    """Decorate a pure function of hashable values, such as shapes. Callers must not modify a result."""
    return functools.update_wrapper(functools.partial(_call_function, function), function)


def _call_function(*call):
    return call_cached(call, call[0], call[1:])


cdef call_cached(tuple key, function, tuple arguments):
    cdef dict cache = get_cache()
    if cache is None:
        return function(*arguments)
    result = cache.get(key, MISSING)
    if result is MISSING:
        result = cache[key] = function(*arguments)
    return result


cdef dict get_cache():
    """Return the cache of the enclosing `cache_arithmetic`, or None."""
    return get_value(active_cache)


cdef add_marker(symbol):
    cdef dict cache = get_cache()
    if cache is not None:
        cache[symbol] = None


cdef forget_results(symbol):
    """Drop the results that were cached since the creation of `symbol`, whose bounds they may depend on."""
    cdef dict cache = get_cache()
    markers, key = [], None
    while cache and key is not symbol:
        key = cache.popitem()[0]
        if type(key) is not tuple:
            markers.append(key)
    if cache is not None:
        cache.update(dict.fromkeys(reversed(markers)))
