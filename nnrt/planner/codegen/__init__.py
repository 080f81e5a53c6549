"""Code generation: from a schedule and its offsets to the instructions of a Program."""
