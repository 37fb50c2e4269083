import functools
import importlib.util
import os

import pytest


@pytest.fixture(scope="package")
def pool():
    """Two engines at a time fill two cores; a GPU machine starts them all at once."""
    if importlib.util.find_spec("vllm") is None:
        pytest.skip("needs vLLM; `make test-engines` installs it")
    from ci.engines.vllm import engine as vllm_engine

    before = dict(os.environ)
    with vllm_engine.processes(min(len(os.sched_getaffinity(0)), 16 if vllm_engine.ON_GPU else 4)) as pool:
        yield pool
        pool.shutdown(cancel_futures=True)
    os.environ.clear()
    os.environ.update(before)


@pytest.fixture(scope="package")
def checkpoint(tmp_path_factory):
    pytest.importorskip("transformers")
    from tests.vllm_plugin.models import CHECKPOINTS

    return functools.cache(lambda name: CHECKPOINTS[name](tmp_path_factory.mktemp(name)))
