"""Support for the interpreter in `nnrt/_core.pyx`: programs, memory, sessions, interrupts and the thread pool."""
