import functools
import importlib.util
import os
from unittest import mock

import pytest


@pytest.fixture(scope="package")
def pool():
    """Threads for `vllm_engine.run`. Two engines at a time fill two cores; a GPU machine starts them all at once."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM; `make test-engines` installs it")
    from ci.engines import processes
    from ci.engines.vllm import engine as vllm_engine

    count = min(len(os.sched_getaffinity(0)), 16 if vllm_engine.ON_GPU else 4)
    with mock.patch.dict(os.environ), processes.side_by_side(count) as pool:
        vllm_engine.RUNNER.start()
        yield pool


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    pytest.importorskip("transformers")
    from tests.vllm_plugin.models import CHECKPOINTS

    return functools.cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp(name)))
