"""The code in the manual's pages."""

import re
from pathlib import Path


def blocks(page: Path, language: str) -> list[str]:
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)


def program(page: Path, device: str) -> str:
    """A page's Python examples, which continue one another. A CPU leaves out those that capture a graph."""
    examples = [code for code in blocks(page, "python") if device == "cuda" or "CUDAGraph" not in code]
    return "\n".join(examples).replace('"cuda"', f'"{device}"')
