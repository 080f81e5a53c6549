"""Elementwise fusion: grouping operations into expressions, compiling them to instructions, and kernel selection."""
