"""The server parses its command line before any engine exists, and spawns workers that load the plugin anew."""

import os
import re
import signal
import socket
import subprocess
import sys
import time

import pytest

pytest.importorskip("transformers")
pytest.importorskip("requests")

import requests

from ci.engines import processes
from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement

pytestmark = pytest.mark.slow


def listens(port):
    """The server announces its start before it accepts connections."""
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@pytest.fixture
def server(checkpoint, tmp_path):
    port, log = sglang_engine.free_port(), tmp_path / "log"
    options = sglang_engine.OPTIONS | {"host": "127.0.0.1", "port": port, "skip_server_warmup": True}
    command = [sys.executable, "-m", "sglang.launch_server", "--model-path", checkpoint("deepseek")]
    for name, value in options.items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command += map(str, value if isinstance(value, list) else [value])
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, start_new_session=True)
    try:
        deadline = time.monotonic() + processes.JOB_SECONDS
        while "Application startup complete" not in (output := log.read_text()) or not listens(port):
            assert process.poll() is None and time.monotonic() < deadline, output
            time.sleep(0.5)
        assert re.search(r"mla_core: \w+ kernels \(16 heads, plain pages of 64", output)
        yield f"http://127.0.0.1:{port}"
    finally:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def test_the_server_answers_as_transformers_does(server, checkpoint):
    prompt = list(range(2, 72))
    with requests.Session() as session:
        session.trust_env = False  # No proxy.
        body = sglang_engine.request([prompt], new_tokens=4)
        [answer] = session.post(f"{server}/generate", json=body, timeout=processes.JOB_SECONDS).json()
    reference = agreement.load_reference(checkpoint("deepseek"))
    result = agreement.compare(reference, [sglang_engine.completion(prompt, answer)])
    assert result.tokens == 4
    assert result.worst_gap < (0.2 if sglang_engine.ON_GPU else 1e-4)
