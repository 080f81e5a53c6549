"""The versioned pickle format of runtimes, streams, outputs and models, and its migrations."""
