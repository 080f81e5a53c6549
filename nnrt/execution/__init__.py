"""The Python side of a call: argument validation, plan variants, the plan cache and asynchronous execution."""
