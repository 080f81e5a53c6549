"""Kernel selection for attention, rotary embeddings and key-value caches on the CPU."""
