import pytest

from tests.checkpoints import write_tiny_llama
from tests.split.nodes import pair, write_secret


@pytest.fixture(scope="package")
def folder(tmp_path_factory):
    return write_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="package")
def secret(tmp_path_factory):
    return write_secret(tmp_path_factory.mktemp("secret"))


@pytest.fixture(scope="package")
def nodes(folder, secret):
    with pair(folder, secret) as both:
        yield both
