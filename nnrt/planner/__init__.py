"""The planner: compiles a graph of core operations to a Program for the executor."""
