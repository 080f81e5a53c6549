"""Front ends: each reads one format into a ModelGraph, and lowers its operations to core operations.

A front end is a module named after `ModelGraph.format` and is imported on first use. It defines
`lower_model(model, inputs)` and `list_unsupported_operators(model)`. A front end for a file format also defines
`read_model(source, signature)`.
"""
