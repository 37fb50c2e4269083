"""What the tests of every kind of model do with an engine: start the servers beside it, and send it requests."""

import importlib.util
import itertools
import multiprocessing
import subprocess
import sys
from dataclasses import dataclass

import pytest

from ci.engines import processes
from ci.engines.sglang import engine as sglang_engine
from ci.models import agreement

HOST_TIERS = ("host", "storage")
UNAVAILABLE = {} if importlib.util.find_spec("lmcache") else {"lmcache": "needs LMCache"}


def each(*names):
    """Runs a test for each of these engines."""
    skips = {name: pytest.mark.skip(reason) for name, reason in UNAVAILABLE.items()}
    return pytest.mark.parametrize("name", [pytest.param(name, marks=skips.get(name, ())) for name in names])


def selected(request):
    """The engines that a module's selected tests name, and that can start here."""
    names = (item.callspec.params["name"] for item in request.session.items if item.path == request.path)
    return [name for name in dict.fromkeys(names) if name not in UNAVAILABLE]


@dataclass(frozen=True)
class Outcome:
    completions: list
    tokens_per_draft: float | None
    tokens_from_host: int


class Client:
    """Starts an engine. The two of a disaggregated pair each have a client, and are sent the same requests."""

    def __init__(self, model, events, options, both_up=None):
        self.llm, self.events, self.options = sglang_engine.start(model, events, **options), events, options
        self.completions, self._infos, self._rooms = [], [], itertools.count(1)
        if both_up:
            both_up.wait(processes.JOB_SECONDS)

    def generate(self, prompts, new_tokens=agreement.NEW_TOKENS, into=None, **route):
        route |= {"routed_dp_rank": 0} if "attn_dp_size" in self.options else {}
        if port := self.options.get("disaggregation_bootstrap_port"):
            route = {"bootstrap_host": "127.0.0.1", "bootstrap_port": port}
            route["bootstrap_room"] = [next(self._rooms) for _ in prompts]
        answers = self.llm.generate(**sglang_engine.request(prompts, new_tokens), **route)
        (self.completions if into is None else into).extend(map(sglang_engine.completion, prompts, answers))
        self._infos += [answer["meta_info"] for answer in answers]

    def push_to_the_host(self, length):
        """Fills the device's cache with other prompts of this length, if the engine has a cache behind that one."""
        if self.options.keys() & {"enable_hierarchical_cache", "enable_lmcache"}:
            for token in range(2, 4 + self.options["max_total_tokens"] // length):
                self.llm.generate(**sglang_engine.request([[token] * length], 1))

    def outcome(self, kind, *more):
        """`kind` extends `Outcome` by the fields in `more`."""
        drafts = sum(info.get("spec_verify_ct", 0) for info in self._infos)
        tiers = [info.get("cached_tokens_details") or {} for info in self._infos]
        tokens_per_draft = len(self._infos) * (agreement.NEW_TOKENS - 1) / drafts if drafts else None
        from_host = sum(found.get(tier, 0) for found in tiers for tier in HOST_TIERS)
        return kind(self.completions, tokens_per_draft, from_host, *more)


def serve(drive, model, events, options, folder):
    """Returns `drive(client, folder)`. LMCache gets its server, and a decoding server a prefilling one."""
    if "enable_lmcache" in options:
        options = options | {"lmcache_config_file": _serve_lmcache(folder, options.get("page_size", 64))}
    if "disaggregation_mode" not in options:
        return drive(Client(model, events, options), folder)
    options = options | {"disaggregation_bootstrap_port": sglang_engine.free_port()}
    both_up, other = multiprocessing.Barrier(2), folder / "prefill"
    other.mkdir()
    prefill = model, events, options | {"disaggregation_mode": "prefill"}, both_up
    multiprocessing.Process(target=_drive_the_other, args=(drive, prefill, other)).start()
    return drive(Client(model, events, options, both_up), folder)


def _drive_the_other(drive, arguments, folder):
    drive(Client(*arguments), folder)


def _serve_lmcache(folder, page_size):
    """Starts LMCache's server in the job's process group, and returns the file that names it."""
    port, config = sglang_engine.free_port(), folder / "lmcache.yaml"
    where = f"--host 127.0.0.1 --port {port} --supported-transfer-mode auto --disable-observability"
    what = f"--chunk-size {page_size} --l1-size-gb 1 --eviction-policy LRU"
    subprocess.Popen([sys.executable, "-m", "lmcache.v1.multiprocess.server", *where.split(), *what.split()])
    config.write_text(f"mp_host: 127.0.0.1\nmp_port: {port}\n")
    return str(config)
