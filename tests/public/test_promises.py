"""What users may rely on is listed in promises.txt. A line may be added, or gain a keyword; none may go."""

import argparse
import inspect
import re
import tomllib
from pathlib import Path

import pytest

import mla_core as mla
from mla_core import cli
from mla_core.bench.suites import SUITES
from mla_core.formats.layouts import LAYOUTS
from mla_core.formats.tokens import FORMATS
from mla_core.testing.features import FEATURES
from tests.public.calls import make_scene, public, public_names

PROMISES = Path(__file__).with_name("promises.txt")
ATTRIBUTES = {
    "spec": "page_size latent_dim rope_dim dtype layout format width stored_width is_fp8 is_packed",
    "cache": "spec storage device scale",
    "rotary": "cos_sin style",
    "shard": "rank world interleave",
    "layer": "heads hidden_dim latent_dim rope_dim max_positions scale",
    "choice": "family config reason summary warning",
}


def signature(name):
    parameters = inspect.signature(public(name)).parameters.values()
    bare = [parameter.replace(annotation=parameter.empty) for parameter in parameters if parameter.name != "self"]
    return str(inspect.Signature(bare)).replace("'", '"')


def flags():
    """Each command with each of its options and arguments."""
    [commands] = [action for action in cli._parser()._actions if isinstance(action, argparse._SubParsersAction)]
    actions = [(name, action) for name, command in commands.choices.items() for action in command._actions[1:]]
    return [(name, flag) for name, action in actions for flag in action.option_strings or [action.metavar]]


def variables():
    return set(re.findall(r"MLA_[A-Z0-9_]+", inspect.getsource(mla.settings)))


def surface():
    project = tomllib.loads((PROMISES.parents[2] / "pyproject.toml").read_text())["project"]
    readers = [name for name, value in vars(mla.settings).items() if inspect.isfunction(value) and name[0] != "_"]
    return [
        *(name + signature(name) for name in (*public_names(), *(f"settings.{reader}" for reader in readers))),
        *(name for name in mla.__all__ if isinstance(public(name), str)),
        *(f"mla-core {flag}" for action in cli._parser()._actions[1:] for flag in action.option_strings),
        *(f"mla-core {command} {flag}" for command, flag in flags()),
        *(f"mla-core bench {suite}" for suite in SUITES),
        *(f"mla-core check {feature}" for feature in FEATURES),
        *sorted(variables()),
        *(f"layout {layout}" for layout in LAYOUTS),
        *(f"format {name}" for name in FORMATS),
        *(f"extra {extra}" for extra in project["optional-dependencies"]),
        *(f"plugin {group} {name}" for group, points in project["entry-points"].items() for name in points),
    ]


def test_the_public_surface_is_the_promised_one():
    promised, actual = set(PROMISES.read_text().splitlines()), set(surface())
    assert not promised - actual, "a promise is broken"
    assert not actual - promised, "add these to promises.txt, if they are to stay for good"


@pytest.mark.parametrize(("name", "attributes"), ATTRIBUTES.items(), ids=ATTRIBUTES)
def test_the_documented_attributes_exist(name, attributes, device):
    scene = make_scene(device)
    scene.choice = mla.choose_decode(scene.spec, scene.heads, device=device)
    assert not [attribute for attribute in attributes.split() if not hasattr(getattr(scene, name), attribute)]
