"""Compiles and launches a step, through NVIDIA's bindings."""
