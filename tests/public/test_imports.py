"""Imports point one way, plugins -> ops -> kernels, and never in a circle. The core never imports an engine."""

import ast
import graphlib
import subprocess
import sys
from pathlib import Path

import pytest

import mla_core

ROOT = Path(__file__).parents[2]
CORE = ROOT / "mla_core"
ENGINES = {"vllm", "sglang"}
PLUGINS = sorted(path.parent for path in ROOT.glob("plugins/*/*/__init__.py"))
TOOLS = {"advice", "checkpoint", "bench", "cli", "testing", "__main__"}

# Each part of the core imports only from the rows above its own. `__init__` is the public names.
ORDER = [
    {"settings"},
    {"runtime"},
    {"formats"},
    {"kernels"},
    {"kernels.common"},
    {"kernels.sm90"},
    {"kernels.cache"},
    {"kernels.plan"},
    {"kernels.combine"},
    {"kernels.decode"},
    {"kernels.prefill"},
    {"kernels.indexer"},
    {"tuning", "reference"},
    {"merge"},
    {"cache"},
    {"absorbed"},
    {"expanded", "indexer"},
    {"layer"},
    {"warm_up"},
    {"__init__"},
    {"testing"},
    {"checkpoint"},
    {"advice", "bench"},
    {"cli"},
    {"__main__"},
]
ROW = {part: row for row, parts in enumerate(ORDER) for part in parts}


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


def module_graph(*packages):
    """Each module of the packages, with those of them that it imports: for types alone and inside functions too."""
    names = {
        path: ".".join(path.relative_to(package.parent).with_suffix("").parts).removesuffix(".__init__")
        for package in packages
        for path in package.rglob("*.py")
    }
    graph = {name: set() for name in names.values()}
    for path, name in set().union(*map(imports, packages)):
        graph[names[path]] |= {name if name in graph else name.rpartition(".")[0]} & graph.keys()
    return graph


def part_of(module):
    _, *names = module.split(".")
    return ".".join(names[: 2 if "kernels" in names[:1] else 1]) or "__init__"


def test_each_part_of_the_core_imports_only_from_the_rows_above_it():
    graph = module_graph(CORE)
    assert set(map(part_of, graph)) == ROW.keys(), "every folder needs a place in ORDER"
    apart = [(user, used) for user in graph for used in graph[user] if part_of(user) != part_of(used)]
    assert not [(user, used) for user, used in apart if ROW[part_of(used)] >= ROW[part_of(user)]]


def test_no_imports_form_a_circle():
    """A plugin's entry point is left out: it holds the backend's name, and loads the backend only on demand."""
    graph = module_graph(CORE, *PLUGINS, ROOT / "ci") | {plugin.name: set() for plugin in PLUGINS}
    graphlib.TopologicalSorter(graph).prepare()  # Its error names the circle.


@pytest.mark.parametrize("back", ["if TYPE_CHECKING:\n    from pkg.a import A", "def f():\n    from pkg import a"])
def test_a_hidden_circle_would_show(back, tmp_path):
    (package := tmp_path / "pkg").mkdir()
    (package / "a.py").write_text("import pkg.b")
    (package / "b.py").write_text(back)
    assert module_graph(package) == {"pkg.a": {"pkg.b"}, "pkg.b": {"pkg.a"}}


def test_the_references_share_no_code_with_the_kernels():
    assert not [(path, part) for path, part in core_imports(CORE / "reference") if part in ("kernels", "tuning")]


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
