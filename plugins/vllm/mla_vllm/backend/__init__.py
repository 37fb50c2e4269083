"""What vLLM imports once a flag names MLA_CORE."""

import importlib

from mla_vllm import versions

versions.check()
importlib.import_module("mla_vllm.backend.hooks")
