"""The manual's examples run, its links lead somewhere, and it lists what the code has."""

import functools
import re
from pathlib import Path

import pytest
import torch

import mla_core as mla
from ci.install import examples
from mla_core.testing.features import FEATURES
from tests.public.test_promises import flags, signature, variables

ROOT = Path(__file__).parents[2]
PAGES = {page.name: page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
API_PAGES = ("api.md", "prefill.md", "sparse.md", "layer.md")


@pytest.mark.parametrize("name", [name for name, page in PAGES.items() if examples.blocks(page, "python")])
def test_the_examples_run(name, device, monkeypatch):
    if device.type == "cpu":  # As on a reader's, but without the C++ compiler that inductor would run.
        monkeypatch.setenv("MLA_KERNELS", "torch")
        monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend="eager"))
    exec(compile(examples.program(PAGES[name], device.type), name, "exec"), {})


@pytest.mark.parametrize("name", PAGES)
def test_links_lead_somewhere(name):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", PAGES[name].read_text()):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


@pytest.mark.parametrize("name", ["mla.md", "contributing.md"])
def test_the_guides_to_the_code_name_files_that_exist(name):
    paths = re.findall(r"`(\w+/[\w/]*(?:\.py|\.txt|\.json)?)`", PAGES[name].read_text())
    assert paths and not [path for path in paths if not ((ROOT / path).exists() or (ROOT / "mla_core" / path).exists())]


def test_every_public_name_has_its_real_signature():
    listings = "".join(block for name in API_PAGES for block in examples.blocks(PAGES[name], "text"))
    documented = dict(re.findall(r"^([\w.]+)(\(.*?\))(?: ->.*)?$", listings, re.MULTILINE))
    assert set(mla.__all__) - documented.keys() == {"Choice", "Step", "__version__", "settings"}  # Never called.
    assert documented == {name: signature(name) for name in documented}


def test_every_variable_is_described():
    assert set(re.findall(r"^\| `(MLA_\w+)` \|", PAGES["serving.md"].read_text(), re.MULTILINE)) == variables()


def test_every_flag_and_feature_is_described():
    words = set(re.findall(r"[\w-]+", PAGES["cli.md"].read_text()))
    assert {flag for _, flag in flags() if flag.startswith("-")} | FEATURES.keys() <= words
