"""What vLLM imports once a flag names MLA_CORE. It subclasses internals that change between releases."""

import vllm

if not vllm.__version__.startswith("0.35."):
    raise ImportError(
        f"MLA_CORE needs vLLM 0.35, and this is {vllm.__version__}: install vllm==0.35.* or drop the flag"
    )
