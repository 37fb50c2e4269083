"""`python -m ci.install.installed_engine ENGINE FOLDER`: the engine generates through the installed plugin."""

import sys
from importlib.util import find_spec
from pathlib import Path

from ci.engines.sglang import engine as sglang_engine
from ci.engines.vllm import engine as vllm_engine
from ci.gate.results import require_our_backend
from ci.models import agreement, checkpoints

ENGINES = {"vllm": vllm_engine, "sglang": sglang_engine}
PROMPTS = [[5, 6, 7], list(range(2, 80))]
REFERENCE = {} if vllm_engine.ON_GPU else {"MLA_KERNELS": "torch"}


def generate(engine: str, model: Path) -> list[agreement.Completion]:
    return ENGINES[engine].generate(ENGINES[engine].start(model), PROMPTS)


def main(engine: str, folder: Path) -> None:
    for package in ("mla_core", f"mla_{engine}"):
        found = find_spec(package)
        assert found and Path(str(found.origin)).is_relative_to(sys.prefix), f"{package} is not this environment's"
    model = checkpoints.deepseek(folder / "model", heads=2)
    completions = ENGINES[engine].run(generate, engine, model, log=folder / "log", variables=REFERENCE)
    require_our_backend(folder / "log")
    gap = agreement.compare(agreement.load_reference(model), completions).gap
    assert gap <= (0.2 if vllm_engine.ON_GPU else 1e-4), f"a log-probability is {gap} from that of transformers"


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
