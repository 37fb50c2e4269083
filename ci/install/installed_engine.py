"""`python -m ci.install.installed_engine ENGINE FOLDER`: the engine generates through the installed plugin."""

import functools
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from ci.engines.sglang import engine as sglang_engine
from ci.engines.vllm import engine as vllm_engine
from ci.gate.results import require_our_backend
from ci.models import agreement, checkpoints

PROMPTS = [[5, 6, 7], list(range(2, 80))]
REFERENCE = {} if vllm_engine.ON_GPU else {"MLA_KERNELS": "torch"}


def through_vllm(model: Path, folder: Path) -> list[agreement.Completion]:
    vllm_engine.enter(folder / "log", REFERENCE)
    return vllm_engine.generate(vllm_engine.start(model), PROMPTS)


def through_sglang(model: Path) -> list[agreement.Completion]:
    return sglang_engine.generate(sglang_engine.start(model), PROMPTS)


def main(engine: str, folder: Path) -> None:
    for package in ("mla_core", f"mla_{engine}"):
        found = find_spec(package)
        assert found and Path(str(found.origin)).is_relative_to(sys.prefix), f"{package} is not this environment's"
    model = checkpoints.deepseek(folder / "model", heads=2)
    if engine == "vllm":
        with vllm_engine.processes(1) as pool:
            completions = pool.submit(through_vllm, model, folder).result()
    else:
        os.environ.update(sglang_engine.VARIABLES)
        completions = sglang_engine.in_process(functools.partial(through_sglang, model), folder, REFERENCE)
    require_our_backend(folder / "log")
    gap = agreement.compare(agreement.load_reference(model), completions).gap
    assert gap <= (0.2 if vllm_engine.ON_GPU else 1e-4), f"a log-probability is {gap} from that of transformers"


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
