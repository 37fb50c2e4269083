import functools
import importlib.util
import os
from unittest import mock

import pytest


def pytest_addoption(parser):
    parser.addoption("--all-engines", action="store_true", help="also start the SGLang engines that CI leaves out")


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Every engine test needs one, so this also sets the engines' environment."""
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("needs SGLang; `make test-sglang` installs it")
    from ci.engines.sglang import engine as sglang_engine
    from tests.sglang_plugin import families, models

    makers = models.CHECKPOINTS | families.CHECKPOINTS
    with mock.patch.dict(os.environ, sglang_engine.VARIABLES):
        yield functools.cache(lambda name: makers[name](tmp_path_factory.mktemp(name)))
