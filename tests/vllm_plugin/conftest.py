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


@pytest.fixture(scope="module")
def selected(request):
    """The engines that this module's selected tests name."""
    tests = [item for item in request.session.items if item.path == request.path and "name" in item.fixturenames]
    return list(dict.fromkeys(test.callspec.params["name"] for test in tests))


@pytest.fixture(scope="module")
def start(pool, tmp_path_factory):
    """Has `run` call `job(engine, model, folder)`, once for each engine. What it returns waits for the result."""
    jobs = {}

    def wait(job, log):
        if job.exception():
            print(log.read_text())
        return job.result()

    def start(name, run, job, engine, model):
        if repr(engine) not in jobs:
            folder = tmp_path_factory.mktemp(f"engine-{name}-")
            future = pool.submit(run, job, engine, model, folder, log=folder / "log", variables=engine.variables)
            jobs[repr(engine)] = functools.partial(wait, future, folder / "log")
        return jobs[repr(engine)]

    return start
