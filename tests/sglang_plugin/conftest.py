import functools
import importlib.util
import os
from unittest import mock

import pytest


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    """Every engine test needs one, so this also sets the engines' environment."""
    if importlib.util.find_spec("sglang") is None:
        pytest.skip("needs SGLang; `make test-sglang` installs it")
    from ci.engines.sglang import engine as sglang_engine
    from tests.sglang_plugin.models import CHECKPOINTS

    with mock.patch.dict(os.environ, sglang_engine.VARIABLES):
        yield functools.cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp(name)))
