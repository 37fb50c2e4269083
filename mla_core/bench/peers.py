"""Finds and loads vLLM's builds of the peers. They use torch's stable ABI, so vLLM itself is not imported."""

import importlib.util
import re
import tempfile
import zipfile
from pathlib import Path
from typing import Any, NamedTuple

import torch

from mla_core.runtime import devices


class Library(NamedTuple):
    title: str
    file: str
    namespace: str  # Under `torch.ops`.
    needs_hopper: bool = True


LIBRARIES = {
    "flashmla": Library("FlashMLA", "_flashmla_C.abi3.so", "_flashmla_C"),
    "flashmla-fp8": Library("FlashMLA for FP8", "_flashmla_extension_C.abi3.so", "_flashmla_extension_C"),
    "fa3": Library("FlashAttention-3", "_vllm_fa3_C.abi3.so", "_vllm_fa3_C"),
    "vllm": Library("vLLM's cache ops", "_C_stable_libtorch.abi3.so", "_C_cache_ops", needs_hopper=False),
}
_FOLDERS = ("", "vllm/", "vllm_flash_attn/", "vllm/vllm_flash_attn/")


class Peers:
    """The libraries under `path` (a folder, a vLLM wheel or a zip), or else those of the installed vLLM."""

    def __init__(self, device: torch.device, path: Path | None = None, gpu: devices.Device | None = None) -> None:
        """`gpu` is what the device really is, for a run in which it poses as another."""
        self.notes: list[str] = []  # Who was left out of the run and why, and what a peer stands for.
        self._device, self._gpu = device, gpu
        self._ops: dict[str, Any] = {}
        self._root = _installed() if path is None else _open(path)
        if path is not None and not any(self.find(library.file) for library in LIBRARIES.values()):
            files = ", ".join(library.file for library in LIBRARIES.values())
            raise ValueError(f"peers is {path}, which holds none of vLLM's libraries; it must hold one of {files}")
        file = self.find("_version.py")
        match = file and re.search(r"^__version__ = .*?['\"](.+?)['\"]", file.read_text(), re.MULTILINE)
        self.versions = {"vllm": match[1]} if match else {}  # A peer of another package adds its own when it runs.

    def ops(self, name: str) -> Any | None:
        """A library's namespace under `torch.ops`, or None, with a note, if it cannot run here."""
        if name not in self._ops:
            self._ops[name] = self._load(LIBRARIES[name])
        return self._ops[name]

    def leave_out(self, title: str, reason: str) -> None:
        self.note(f"Ran without {title}: {reason}.")

    def note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _load(self, library: Library) -> Any | None:
        file, device = self.find(library.file), self._gpu or devices.describe(self._device)
        if library.needs_hopper and device.arch != "sm90":
            reason = "it needs a Hopper GPU"
        elif not device.is_nvidia:
            reason = "it needs an NVIDIA GPU"
        elif file is None:
            reason = f"{library.file} was not found; install vLLM or pass --peers"
        else:
            try:
                _load_library(file)
                return getattr(torch.ops, library.namespace)
            except OSError as error:
                reason = f"{library.file} does not load ({error.__cause__ or error})"
        self.leave_out(library.title, reason)
        return None

    def find(self, name: str) -> Path | zipfile.Path | None:
        """A file or folder of vLLM's, by its path in the package."""
        candidates = (self._root / (folder + name) for folder in _FOLDERS) if self._root else ()
        return next((file for file in candidates if file.exists()), None)


def _installed() -> Path | None:
    spec = importlib.util.find_spec("vllm")
    return Path(spec.origin).parent if spec and spec.origin else None


def _open(path: Path) -> Path | zipfile.Path:
    if path.is_dir():
        return path
    if zipfile.is_zipfile(path):
        return zipfile.Path(path)
    problem = "is no archive" if path.exists() else "does not exist"
    raise ValueError(f"peers is {path}, which {problem}; it must be a folder, a vLLM wheel or a zip")


def _load_library(file: Path | zipfile.Path) -> None:
    if isinstance(file, Path):
        torch.ops.load_library(str(file))
        return
    with tempfile.TemporaryDirectory() as folder:  # A loaded library outlives its file.
        (copy := Path(folder, file.name)).write_bytes(file.read_bytes())
        torch.ops.load_library(str(copy))
