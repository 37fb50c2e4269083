"""`vllm serve` alone spawns its engine, which then unpickles the backends' names before it loads any plugin."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request

import pytest

pytest.importorskip("transformers")

from ci import agreement, vllm_engine
from tests.vllm_plugin.engines import TWINS

pytestmark = pytest.mark.slow

START_SECONDS = 600


@pytest.fixture
def server(pool, checkpoint):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    options = vllm_engine.OPTIONS | {"host": "127.0.0.1", "port": port, "attention_backend": "mla_core"}
    options["attention_config"] = {"mla_prefill_backend": "mla_core"}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", checkpoint("deepseek")]
    for name, value in options.items():
        command.append("--" + name.replace("_", "-"))
        if value is not True:
            command.append(json.dumps(value) if isinstance(value, dict) else str(value))
    environment = os.environ | {"VLLM_ENABLE_V1_MULTIPROCESSING": "1"} | TWINS
    with subprocess.Popen(command, env=environment, start_new_session=True) as process:
        try:
            wait_for(process, port)
            yield f"http://127.0.0.1:{port}"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)


def wait_for(process, port):
    deadline = time.monotonic() + START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with socket.socket() as client:
            if client.connect_ex(("127.0.0.1", port)) == 0:
                return
        time.sleep(0.5)
    pytest.fail("the server did not start")


def test_the_server_answers_as_transformers_does(server, checkpoint):
    prompt = list(range(2, 142))
    body = {"prompt": prompt, "max_tokens": 4, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
    body |= {"logprobs": 0, "return_tokens_as_token_ids": True}
    request = urllib.request.Request(
        f"{server}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=START_SECONDS) as response:
        answer = json.load(response)["choices"][0]
    tokens = answer["token_ids"]
    logprobs = [{token: value} for token, value in zip(tokens, answer["logprobs"]["token_logprobs"], strict=True)]
    reference = agreement.load_reference(checkpoint("deepseek"))
    result = agreement.compare(reference, [agreement.Completion(prompt, tokens, logprobs, 0)])
    assert result.tokens == 4
    assert result.worst_gap < (0.2 if vllm_engine.ON_GPU else 1e-4)
