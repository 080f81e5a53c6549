"""A mutation fuzzer. It loads, plans and executes models in a child process with guard pages and resource limits.

Any exception other than `nnrt.Error` is a failure. A mutation's index is its seed: `--first N --count 1` replays it.

    python -m tests.safety.fuzzing --count 100000
"""

import argparse
import collections
import faulthandler
import math
import multiprocessing
import random
import re
import resource
import signal
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np

import nnrt
from tests.safety import guards
from tests.safety.mutations import mutate_array, mutate_model
from tests.safety.seed_corpus import build_seed_corpus

MEMORY_BYTES = 8 << 20
STEP_WORK = 1 << 28
_HEADROOM_BYTES = 1 << 30
_TIMEOUT_SECONDS = 10  # Per file. It counts CPU time, so that system load does not affect the result.
_BATCH_SIZE = 2000


def limit_address_space():
    """Limit the address space of this process to its current size plus `_HEADROOM_BYTES`."""
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (mapped + _HEADROOM_BYTES, resource.getrlimit(resource.RLIMIT_AS)[1]))


def restart_cpu_timeout():
    """Terminate this process with a traceback after `_TIMEOUT_SECONDS` of CPU time. Each call restarts the timer."""
    faulthandler.register(signal.SIGPROF, chain=True)
    signal.setitimer(signal.ITIMER_PROF, _TIMEOUT_SECONDS)


def _adapt_inputs(specs, arrays):
    """Yield `arrays` resized and cast to the mutated `specs`, so that input validation does not reject them."""
    for index, spec in enumerate(specs):
        array = arrays[index] if index < len(arrays) else np.ones(2)
        sizes = [*array.shape, *[2] * len(spec.shape or ())]
        shape = [size if isinstance(size, int) else sizes[axis] for axis, size in enumerate(spec.shape or ())]
        is_resizable = spec.shape is not None and math.prod(size or 1 for size in shape) <= 1 << 16
        yield (np.resize(array, shape) if is_resizable else array).astype(spec.dtype)


def _generate_mutation(families, mutation_index):
    rng = random.Random(mutation_index)
    with warnings.catch_warnings(action="ignore"):
        return rng, *mutate_model(rng, *rng.choice(rng.choice(rng.choice(families))))


def _execute_model(rng, data, arrays):
    runtime = nnrt.Runtime(data, threads=rng.choice([1, 1, 1, 2]), loop_timeout=0.05)
    with warnings.catch_warnings(action="ignore"):
        arrays = list(_adapt_inputs(runtime.inputs, arrays))
        mutated_arrays = list(
            _adapt_inputs(runtime.inputs, [mutate_array(rng, x) if rng.random() < 0.5 else x for x in arrays])
        )
    if rng.random() < 0.2:
        runtime.prepare()
    runtime.execute(arrays, timeout=1)
    try:
        runtime.execute(mutated_arrays, timeout=1)
    except nnrt.Error:
        runtime.execute(arrays, timeout=1)


def _run_worker(families, mutation_indexes, side, results):
    nnrt.limits.memory_bytes, nnrt.limits.step_work, nnrt.limits.operations = MEMORY_BYTES, STEP_WORK, 2000
    guards.install(side)
    faulthandler.enable()
    warnings.simplefilter("error")
    limit_address_space()
    for mutation_index in mutation_indexes:
        restart_cpu_timeout()
        mutation = _generate_mutation(families, mutation_index)
        try:
            _execute_model(*mutation)
            results.send(("ran", None))
        except nnrt.Error as error:
            results.send((next(kind.__name__ for kind in type(error).__mro__ if kind.__name__ in nnrt.__all__), None))
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            nnrt_frames = [
                f"{Path(frame.filename).name}:{frame.lineno}" for frame in frames if "nnrt/" in frame.filename
            ]
            kind = re.sub(r"-?\d+", "N", f"{type(error).__name__}: {error}")[:100]
            results.send(("fault", f"{kind} at {' < '.join(nnrt_frames[:-4:-1])}"))


def _run_mutations(families, mutation_indexes):
    """Yield each mutation's index, outcome and failure message. The worker is restarted after a crash."""
    context = multiprocessing.get_context("fork")
    while mutation_indexes:
        reader, writer = context.Pipe(duplex=False)
        batch, side = (
            mutation_indexes[: _BATCH_SIZE - mutation_indexes[0] % _BATCH_SIZE],
            guards.SIDES[mutation_indexes[0] // _BATCH_SIZE % 4 == 3],
        )
        child = context.Process(target=_run_worker, args=(families, batch, side, writer))
        child.start()
        writer.close()
        for mutation_index in batch:
            mutation_indexes = mutation_indexes[1:]
            try:
                yield mutation_index, *reader.recv()
            except EOFError:
                child.join()
                yield (
                    mutation_index,
                    "fault",
                    f"mutation {mutation_index} terminated the worker with exit code {child.exitcode}",
                )
                break
        child.join()


def _load_recorded_corpus(directory):
    def load_case(path):
        with np.load(path) as saved:
            data, *arrays = saved.values()
        return data.tobytes(), arrays

    by_format = collections.defaultdict(list)
    for family in sorted(directory.iterdir()):
        by_format[family.name.partition("-")[0]].append([load_case(path) for path in sorted(family.iterdir())])
    return [families for families in by_format.values() for _ in range(3)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--count", type=int, default=1000, help="the number of mutations")
    parser.add_argument("--first", type=int, default=0, help="the index of the first mutation")
    parser.add_argument("--originals", type=Path, help="an additional seed corpus, from tests.safety.recording")
    parser.add_argument("--keep", type=Path, help="an output directory for one reproducer of each failure")
    options = parser.parse_args()
    corpus = build_seed_corpus()
    for data, arrays in corpus:  # Validate the corpus, and import all modules before forking.
        nnrt.Runtime(data, threads=1).execute(arrays)
    families = [[corpus], *(_load_recorded_corpus(options.originals) if options.originals else ())]
    outcomes, failures = collections.Counter(), set()
    for mutation_index, outcome, failure in _run_mutations(
        families, range(options.first, options.first + options.count)
    ):
        outcomes[outcome] += 1
        if failure and failure not in failures:
            failures.add(failure)
            print(f"{mutation_index}: {failure}", flush=True)
            if options.keep:
                (options.keep / str(mutation_index)).write_bytes(_generate_mutation(families, mutation_index)[1])
        if outcomes.total() % 10_000 == 0:
            print(f"{outcomes.total()} mutations completed", file=sys.stderr)
    failure_count = outcomes.pop("fault", 0)
    print(
        f"{options.count} mutations, {failure_count} faults:",
        ", ".join(f"{n} {name}" for name, n in outcomes.most_common()),
    )
    return bool(failure_count)


if __name__ == "__main__":
    sys.exit(main())
