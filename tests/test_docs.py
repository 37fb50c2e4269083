"""The manual's examples run, and its signatures are the code's."""

import functools
import inspect
import re
from pathlib import Path

import pytest

import mla_core as mla

DOCS = Path(__file__).parents[1] / "docs"


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (DOCS / page).read_text(), re.MULTILINE | re.DOTALL)


@pytest.mark.parametrize("page", ["api.md", "layouts.md"])
def test_the_examples_run(page, device):
    """A page's examples continue one another. A CPU leaves out the one that captures a graph."""
    examples, names = [code for code in blocks(page, "python") if device.type == "cuda" or "Graph" not in code], {}
    assert examples
    for code in examples:
        exec(code.replace('"cuda"', f'"{device.type}"'), names)


def test_every_public_name_has_its_real_signature():
    documented = dict(re.findall(r"^([\w.]+)(\(.*?\))(?: ->.*)?$", "".join(blocks("api.md", "text")), re.MULTILINE))
    assert set(mla.__all__) - documented.keys() == {"Choice", "Step", "settings"}  # Nobody calls these.
    for name, written in documented.items():
        signature = inspect.signature(functools.reduce(getattr, name.split("."), mla))
        bare = [p.replace(annotation=p.empty) for p in signature.parameters.values() if p.name != "self"]
        assert written == str(inspect.Signature(bare)).replace("'", '"'), name


def test_every_variable_is_described():
    variables = set(re.findall(r"MLA_[A-Z0-9_]+", inspect.getsource(mla.settings)))
    assert set(re.findall(r"^\| `(MLA_\w+)` \|", (DOCS / "api.md").read_text(), re.MULTILINE)) == variables
