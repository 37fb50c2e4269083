"""Generates through vLLM with `--attention-backend MLA_CORE`, and compares the result with transformers."""

import argparse
import math
import tempfile
from pathlib import Path

import transformers
from rich.console import Console
from rich.table import Table

from ci.engines import processes
from ci.engines.vllm import engine as vllm_engine
from ci.models import agreement, checkpoints

# Several times what rounding gives, and a fraction of what wrong attention does.
MOST_GAP = 0.2 if vllm_engine.ON_GPU else 1e-4


def generate(model: Path | str) -> list[agreement.Completion]:
    llm = vllm_engine.start(model)
    batches = agreement.batches(llm.model_config.get_vocab_size())
    return [completion for batch in batches for completion in vllm_engine.generate(llm, batch)]


def demonstrate(model: Path | str, log: Path, console: Console) -> bool:
    where = "on the GPU" if vllm_engine.ON_GPU else "in Triton's interpreter, as there is no GPU"
    console.print(f"Running vLLM with --attention-backend MLA_CORE {where}")
    try:
        with console.status("Generating"):
            completions = vllm_engine.run(generate, model, log=log, seconds=math.inf)  # It may download the model.
    except Exception as error:
        console.out(log.read_text(), f"vLLM failed: {error}", sep="\n")
        return False
    for line in log.read_text().splitlines():
        if "MLA_CORE: " in line:
            console.out(line[line.index("MLA_CORE: ") :])

    with console.status("Comparing with transformers in float32"):
        reference = agreement.load_reference(model)
        results = [agreement.compare(reference, [completion]) for completion in completions]
    table = Table("Prompt", "Cached", "First new tokens", "Equal to transformers", "Log-prob. gap")
    for completion, result in zip(completions, results, strict=True):
        cells = len(completion.prompt), completion.cached_tokens, " ".join(map(str, completion.tokens[:4]))
        table.add_row(*map(str, cells), f"{result.equal_tokens}/{result.tokens}", f"{result.gap:.1e}")
    console.print(table)
    agrees = all(result.gap <= MOST_GAP for result in results)
    console.print(f"vLLM {'agrees' if agrees else 'DISAGREES'} with transformers: the limit on a gap is {MOST_GAP}")
    return agrees


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", help="an MLA model's folder or name (default: a small random DeepSeek-V3)")
    model = parser.parse_args().model
    transformers.logging.disable_progress_bar()
    if model:
        try:
            transformers.AutoConfig.from_pretrained(model)
        except (OSError, ValueError) as error:
            parser.error(f"{model} is neither a checkpoint folder nor a model that can be fetched ({error})")
    with tempfile.TemporaryDirectory() as folder:
        model = model or checkpoints.deepseek(Path(folder, "model"))
        return 0 if demonstrate(model, Path(folder, "vllm.log"), Console(highlight=False)) else 1


if __name__ == "__main__":
    processes.exit_on_signals()
    raise SystemExit(main())
