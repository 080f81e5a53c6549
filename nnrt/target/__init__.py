"""The processor: its instruction sets and features, and the size thresholds that are tuned for it."""
