"""One process writes inputs into a pool, and another executes into the same pool. No tensor is copied between them."""

import multiprocessing
from multiprocessing.connection import Connection

import numpy as np

import nnrt
from nnrt.nnapi import FuseCode, ModelBuilder


def get_arrays(pool: nnrt.MemoryPool) -> tuple[np.ndarray, np.ndarray]:
    """Return the input and output arrays, which are at the same offsets in both processes."""
    return pool.array("float32", (1, 4), offset=0), pool.array("float32", (1, 2), offset=64)


def build_dense_layer() -> nnrt.Model:
    builder = ModelBuilder()
    x, weights, bias, y = (builder.add_operand("TENSOR_FLOAT32", shape) for shape in ((1, 4), (2, 4), (2,), (1, 2)))
    activation = builder.add_operand("INT32")
    builder.set_operand_value(weights, [[1, 1, 1, 1], [-1, -1, -1, -1]])
    builder.set_operand_value(bias, [1, 1])
    builder.set_operand_value(activation, FuseCode.RELU)
    builder.add_operation("FULLY_CONNECTED", [x, weights, bias, activation], [y])
    builder.identify_inputs_and_outputs([x], [y])
    return builder.finish()


def serve_requests(pool: nnrt.MemoryPool, client: Connection) -> None:
    runtime = nnrt.Runtime(build_dense_layer())
    x, y = get_arrays(pool)
    while client.recv() == "execute":
        runtime.execute([x], out=[y])
        client.send("done")


def main() -> None:
    pool, context = nnrt.MemoryPool(128), multiprocessing.get_context("spawn")
    server, client = context.Pipe()
    process = context.Process(target=serve_requests, args=(pool, client), daemon=True)
    process.start()
    client.close()  # `recv` now raises EOFError instead of blocking if the server exits.

    x, y = get_arrays(pool)
    for value in range(3):
        x[...] = value
        server.send("execute")
        server.recv()
        print(x[0].tolist(), "->", y[0].tolist())
    server.send("stop")
    process.join()


if __name__ == "__main__":
    main()
