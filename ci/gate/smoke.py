"""The smoke suite: generated checkpoints, and an engine's log-probabilities beside those of transformers."""

import functools
import math
import os
import statistics
import threading
from collections.abc import Sequence
from pathlib import Path

import transformers

from ci import interpreter
from ci.gate.cases import Case, Smoke
from ci.gate.engines import ENGINES, ON_GPU
from ci.gate.results import Check, Failure, Result, require_our_backend
from ci.models import agreement, checkpoints

_building = threading.Lock()  # To build a model, transformers changes global state, and so does seeding.


def checks(engine: str, smoke: Smoke, cases: Sequence[Case], scratch: Path) -> list[Check]:
    runner = ENGINES[engine].runner
    runner.start()
    transformers.logging.disable_progress_bar()

    def run(case: Case, result: Result, log: Path) -> None:
        gaps = smoke.max_gap
        result.limit = limit = gaps.fp8 if case.cache == "fp8" else gaps.bfloat16 if ON_GPU else gaps.float32
        with _building:
            model = served = checkpoints.published(scratch / case.name / "model", case.model, case.heads)
        if case.cache == "fp8":
            served = checkpoints.with_fp8_scales(model, model.with_name("scaled"), ENGINES[engine].scale_modules)
        completions = runner.run(answer, engine, case, served, log, log=log, seconds=smoke.seconds)
        result.backend, result.kernels = require_our_backend(log)
        with _building:
            reference = agreement.load_reference(model)
        judge(result, [agreement.compare(reference, [completion]) for completion in completions], limit)

    return [Check(case.name, functools.partial(run, case)) for case in cases]


def answer(engine: str, case: Case, model: Path, log: Path) -> list[agreement.Completion]:
    os.environ.update(MLA_CACHE_LAYOUT=case.layout, MLA_PAGE_SIZE=str(case.page_size))
    if not ON_GPU and engine not in case.interpreted:
        os.environ.setdefault("MLA_KERNELS", "torch")
    interpreter.speed_up()
    if not ON_GPU:
        interpreter.enlarge_tiles()
    generate = ENGINES[engine].start(case, model)
    require_our_backend(log)
    vocabulary = checkpoints.SIZES["vocab_size"]
    batches = [*agreement.batches(vocabulary), [agreement.long_prompt(vocabulary)]]
    return [completion for batch in batches for completion in generate(batch)]


def judge(result: Result, prompts: list[agreement.Agreement], limit: float) -> None:
    """By the worst prompt, since a fault may touch only the short ones, or those with a cached prefix.

    A fault in prefill shows mostly in an answer's first token, so the first tokens together count as one more.
    """
    if any(prompt.tokens != agreement.NEW_TOKENS for prompt in prompts):
        raise Failure("missed", f"an answer does not have the {agreement.NEW_TOKENS} tokens that were asked for")
    if not all(math.isfinite(prompt.gap) for prompt in prompts):
        raise Failure("missed", "a log-probability is not finite")
    worst = max(prompts, key=lambda prompt: prompt.gap)
    result.measured, result.detail = worst.gap, f"prompt {prompts.index(worst) + 1} of {len(prompts)}: {worst}"
    if (first_gap := math.sqrt(statistics.fmean(prompt.first_gap**2 for prompt in prompts))) > worst.gap:
        result.measured, result.detail = first_gap, f"the first tokens of {len(prompts)} prompts: gap {first_gap:.2g}"
    if result.measured > limit:
        raise Failure("missed", f"{result.detail}, above the limit of {limit:g}")
