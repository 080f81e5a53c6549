"""Opens a model on one engine, runs it once, and prints the elapsed seconds and the resident bytes.

The argument is the path of a pickle of built-in values and arrays. The script loads the engines module by path, so that
a peer's measurement excludes importing nnrt.
"""

import importlib
import mmap
import pickle
import runpy
import sys
import time
from pathlib import Path

if __name__ == "__main__":
    engines_file, engine, request_fields, options, imports = pickle.loads(Path(sys.argv[1]).read_bytes())
    engines = runpy.run_path(engines_file)
    engines["disable_peer_telemetry"]()
    for module in imports:
        importlib.import_module(module)
    request, start = engines["InferenceRequest"](*request_fields), time.perf_counter()
    run = engines["ENGINES"][engine].open(request, **options)
    outputs = run(request.arrays)
    print(time.perf_counter() - start, int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE)
