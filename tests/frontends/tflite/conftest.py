import pytest

from tests.frontends.tflite.comparison import RandomValues


@pytest.fixture
def values():
    return RandomValues()
