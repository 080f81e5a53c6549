"""The CUDA device: its passes, the generator of its kernels, and the runtime that launches them."""
