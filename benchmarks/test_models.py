"""Measures one call of each workload, on each engine whose outputs are correct."""


def test_model(benchmark, measure, workload, engine):
    benchmark.extra_info.update(suite=workload.suite, model=workload.name)
    measure(workload.name, engine, workload.open_checked(engine), workload.request.arrays)
