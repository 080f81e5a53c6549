cdef call_cached(tuple key, function, tuple arguments)
cdef dict get_cache()
cdef add_marker(symbol)
cdef forget_results(symbol)
