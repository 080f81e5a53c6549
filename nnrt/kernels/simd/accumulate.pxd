from nnrt.kernels.simd.vector cimport vfloat


cdef extern from "simd_accumulate.h" nogil:
    vfloat vaccumulate_product(vfloat total, vfloat a, vfloat b)
