"""Imports point one way: plugins -> ops -> kernels. The core never imports an engine."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import mla_core

ROOT = Path(__file__).parents[2]
CORE = ROOT / "mla_core"
ENGINES = {"vllm", "sglang"}
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/*/__init__.py"))
TOOLS = {"bench", "cli", "testing", "__main__"}

# The parts of the core that each layer may import, besides itself.
LAYERS = {
    "runtime": {"settings"},
    "formats": {"runtime"},
    "kernels": {"runtime", "formats"},
    "tuning": {"runtime", "formats", "kernels"},
}


def nodes(root):
    paths = sorted(root.rglob("*.py")) if root.is_dir() else [root.with_suffix(".py")]
    return [(path, node) for path in paths for node in ast.walk(ast.parse(path.read_text()))]


def imports(root):
    """Each file under `root` with each dotted name that it imports, in a function or at the top."""
    found = set()
    for path, node in nodes(root):
        if isinstance(node, ast.Import):
            found |= {(path, alias.name) for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import, which this test cannot follow"
            found |= {(path, f"{node.module}.{alias.name}") for alias in node.names}
    assert found
    return found


def core_imports(root):
    """As `imports`, with only the part of the core; "" is the package as a whole."""
    split = ((path, [*name.split("."), ""]) for path, name in imports(root))
    return {(path, parts[1]) for path, parts in split if parts[0] == "mla_core"}


def layer_of(path):
    return path.relative_to(CORE).parts[0].removesuffix(".py")


@pytest.mark.parametrize("layer", LAYERS)
def test_a_layer_imports_nothing_above_it(layer):
    assert not [(path, part) for path, part in core_imports(CORE / layer) if part not in {layer, *LAYERS[layer]}]


def test_the_references_share_no_code_with_the_kernels():
    assert not [(path, part) for path, part in core_imports(CORE / "reference") if part in ("kernels", "tuning")]


def test_no_op_imports_a_tool():
    assert not [(path, part) for path, part in core_imports(CORE) if part in TOOLS and layer_of(path) not in TOOLS]


def test_the_core_imports_no_engine_and_no_plugin():
    """The benchmark alone may import an engine, whose kernels are its peers."""
    packages = {(path, name.partition(".")[0]) for path, name in imports(CORE)}
    assert not [(path, name) for path, name in packages if name in {"ci", "tests", *(p.name for p in PLUGINS)}]
    assert not [(path, name) for path, name in packages if name in ENGINES and layer_of(path) != "bench"]


def test_importing_the_core_loads_no_engine_and_no_tool():
    script = "import sys, mla_core; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True).split()
    assert "mla_core.absorbed.decode" in loaded
    assert not {*ENGINES, *(f"mla_core.{tool}" for tool in TOOLS)}.intersection(loaded)


def test_only_settings_reads_the_environment():
    readers = {
        path
        for root in (CORE, *PLUGINS)
        for path, node in nodes(root)
        if {getattr(node, "attr", None), getattr(node, "name", None)} & {"environ", "environb", "getenv"}
    }
    assert readers == {CORE / "settings.py"}


@pytest.mark.parametrize("plugin", PLUGINS, ids=lambda path: path.name)
def test_a_plugin_uses_only_public_names_and_has_no_kernel(plugin):
    used = {part for _, part in core_imports(plugin)} - {""}
    for _, node in nodes(plugin):
        match node:
            case ast.Attribute(ast.Name("mla" | "mla_core"), name):
                used.add(name)
            case ast.Import(names):
                assert all(alias.asname in (None, "mla") for alias in names if alias.name == "mla_core")
    assert "decode" in used
    assert used <= set(mla_core.__all__)
    assert not [name for _, name in imports(plugin) if "triton" in name.split(".")]


def test_no_folder_on_the_path_shadows_an_engine():
    """`plugins/vllm` would be importable as `vllm` if `plugins/` were on the path."""
    ours = [Path(entry).resolve() for entry in sys.path if Path(entry).resolve().is_relative_to(ROOT)]
    sources = [folder for folder in ours if "site-packages" not in folder.parts]
    assert ROOT in sources
    assert not [folder / engine for folder in sources for engine in ENGINES if (folder / engine).is_dir()]
