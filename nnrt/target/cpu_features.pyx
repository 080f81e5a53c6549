"""Run-time detection of processor features. A feature counts only if the operating system has enabled it."""

cdef extern from "cpu_features.h":
    int query_cpu_feature(const char* name)


def has_cpu_feature(str name):
    """Return whether the processor has the feature `name`, which cpu_features.h must list for this architecture."""
    encoded_name = name.encode()
    cdef int result = query_cpu_feature(encoded_name)
    if result < 0:
        raise ValueError(f"expected a feature that cpu_features.h lists for this architecture, got {name!r}")
    return result != 0
