"""An SGLang platform of CPU tensors, plain torch operators and Triton's interpreter."""

import os


def select() -> str | None:
    """SGLang asks in every process."""
    return "mla_sglang_cpu.platform.InterpreterPlatform" if os.environ.get("SGLANG_PLATFORM") == __name__ else None
