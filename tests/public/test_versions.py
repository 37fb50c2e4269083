"""Installing asks for no release of torch or Triton, so importing has to."""

import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch
import triton

from mla_core.runtime import versions


def import_with(module, version, monkeypatch):
    monkeypatch.setattr(module, "__version__", version)
    runpy.run_path(versions.__file__)


def test_no_requirement_can_replace_an_engines_package():
    """torch brings its own build of Triton, under a name that depends on the GPU."""
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert all(name.isalpha() and name != "triton" for name in project["dependencies"])


def test_a_missing_triton_is_explained():
    script = "import sys; sys.modules['triton'] = None; import mla_core"
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "comes with torch's builds for CUDA" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("module", "version", "oldest"), [(torch, "2.9.1+cu128", "2.11"), (triton, "3.5.1", "3.6")])
def test_an_old_release_is_refused(module, version, oldest, monkeypatch):
    with pytest.raises(ImportError) as error:
        import_with(module, version, monkeypatch)
    assert str(error.value) == f"mla-core needs {module.__name__} {oldest} or later, and this is {version}"


@pytest.mark.parametrize(
    ("module", "version", "warnings"), [(torch, "2.11.0a0+git", 0), (triton, "3.9.1", 0), (triton, "3.10.0", 1)]
)
def test_only_a_newer_triton_gets_a_warning(module, version, warnings, monkeypatch, recwarn):
    import_with(module, version, monkeypatch)
    assert ["mla-core check" in str(warning.message) for warning in recwarn] == [True] * warnings
