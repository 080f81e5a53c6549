"""Memory planning: liveness, copy coalescing, the temporary-offset map and its independent verifier."""
