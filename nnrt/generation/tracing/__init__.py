"""The traced functions of a Generator. A start from the plan cache does not import them."""
