"""Generates the CUDA C++ source of a step. It needs neither a GPU nor NVIDIA's packages."""
