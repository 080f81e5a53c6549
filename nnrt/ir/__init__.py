"""The intermediate representation: the graph builder, symbolic scalars and the registry of core operations."""
