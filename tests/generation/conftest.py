import functools

import pytest

import nnrt
from tests.generation.networks import write_directory


@pytest.fixture(scope="session")
def get_generator(tmp_path_factory):
    """A function that returns the one Generator of a layout."""
    return functools.cache(lambda layout: nnrt.Generator(write_directory(tmp_path_factory.mktemp(layout), layout)))
