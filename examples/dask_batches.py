"""Batch inference over a Dask cluster. Each worker builds the runtime once, and its threads share it.

    pip install distributed
    python -m examples.dask_batches model.onnx rows.npy predictions.npy

The model has one input, whose first axis is the batch, and its first output is saved. The cluster here is local and
listens only on the loopback address; `predict_in_batches` accepts a client of any cluster.
"""

import argparse
from pathlib import Path

import numpy as np
from distributed import Client, LocalCluster, Worker, WorkerPlugin, get_worker

import nnrt


class RuntimePlugin(WorkerPlugin):
    """Dask sets it up on every worker, including those that join or restart later."""

    name = "nnrt"

    def __init__(self, model: bytes) -> None:
        self.model = model  # Workers need not share a file system.

    def setup(self, worker: Worker) -> None:
        self.runtime = nnrt.Runtime(self.model, threads=1)  # Dask's threads provide the parallelism.


def run_batch(batch: np.ndarray) -> np.ndarray:
    return get_worker().plugins[RuntimePlugin.name].runtime.execute(batch)[0]


def predict_in_batches(client: Client, model: Path, rows: np.ndarray, batch_size: int) -> np.ndarray:
    client.register_plugin(RuntimePlugin(model.read_bytes()))
    batches = client.scatter(np.split(rows, range(batch_size, len(rows), batch_size)), hash=False)
    return np.concatenate(client.gather(client.map(run_batch, batches)))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    for name in ("model", "rows", "predictions"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--batch-size", type=int, default=256)
    options = parser.parse_args(arguments)
    loopback = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with LocalCluster(n_workers=options.workers, **loopback) as cluster, Client(cluster) as client:
        predictions = predict_in_batches(client, options.model, np.load(options.rows), options.batch_size)
    np.save(options.predictions, predictions)
    print(f"wrote {len(predictions)} predictions to {options.predictions}")


if __name__ == "__main__":
    main()
