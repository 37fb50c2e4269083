"""Installs the project as a user would, away from the checkout, and runs what was installed.

It goes into a bare environment and into a clone of each engine's, from a wheel and from a git URL. A clone is made of
hard links, so it costs nothing and the engine's own environment stays as it is.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import metadata
from pathlib import Path

from ci.engines import processes
from ci.install import examples

ROOT = Path(__file__).parents[2]
PACKAGES = (Path("mla_core"), Path("plugins/sglang/mla_sglang"), Path("plugins/vllm/mla_vllm"))
UV = Path(sys.executable).with_name("uv")


def run(*command: object, cwd: Path, **variables: str) -> str:
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=inherited | variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))[:300]} failed:\n{done.stdout[-4000:]}{done.stderr[-4000:]}")
    return done.stdout


def snapshot(repository: Path) -> None:
    """A repository of the working tree, with none of the leftovers that a build in the checkout would pick up."""
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name)
    identity = ("-c", "user.name=mla-core", "-c", "user.email=", "-c", "commit.gpgsign=false")
    for command in (["init"], ["add", "."], [*identity, "commit", "--no-verify", "--message", "Snapshot"]):
        run("git", *command, cwd=repository)


def sources(repository: Path) -> dict[str, bytes]:
    """What an installation must hold, besides its metadata."""
    files = {
        str(path.relative_to(repository / package.parent)): path.read_bytes()
        for package in PACKAGES
        for path in (repository / package).rglob("*")
        if path.is_file()
    }
    assert all(f"{package.name}/py.typed" in files for package in PACKAGES), "a package has no py.typed"
    return files


def check_wheel(wheel: Path, wanted: dict[str, bytes]) -> None:
    with zipfile.ZipFile(wheel) as archive:
        held = {name for name in archive.namelist() if not name.partition("/")[0].endswith(".dist-info")}
    assert held == wanted.keys(), f"the wheel and the three packages differ in {sorted(held ^ wanted.keys())}"
    print(f"{wheel.name}: the three packages with their py.typed, and nothing else", flush=True)


def site_packages(python: Path) -> Path:
    return Path(run(python, "-c", "import sysconfig; print(sysconfig.get_path('platlib'))", cwd=ROOT).strip())


def versions(site: Path) -> dict[str, str]:
    return {found.name: found.version for found in metadata.distributions(path=[str(site)])}


def link(source: str, target: str) -> None:
    try:
        os.link(source, target)
    except OSError:  # Another file system.
        shutil.copy2(source, target)


def check_install(name: str, original: Path | None, work: Path, routes: list[str], wanted: dict[str, bytes]) -> str:
    """Returns what was seen to work. `original` is the engine's Python. The last of `routes` stays installed."""
    python, home = work / name / "bin" / "python", work / "home"
    run(UV, "venv", "--python", original or sys.executable, work / name, cwd=home)
    site = site_packages(python)
    if original:
        half_written = shutil.ignore_patterns("*.pyc.*")  # The engine may be in use.
        shutil.copytree(site_packages(original), site, True, half_written, copy_function=link, dirs_exist_ok=True)
    # Left to choose, a bare environment would download gigabytes of a newer torch.
    known_torch = [] if original else ["--constraints", work / "torch.txt"]
    for route in routes:
        run(UV, "pip", "uninstall", "--python", python, "mla-core", cwd=home)
        before = versions(site)
        run(UV, "pip", "install", "--python", python, *known_torch, route, cwd=home)
        assert before.items() <= versions(site).items(), f"installing {route} changed a package of {name}"
        assert all((site / path).read_bytes() == content for path, content in wanted.items()), f"{route} differs"

    info = run(python.with_name("mla-core"), "info", cwd=home)
    assert "kernels (" in info, info
    assert run(python.with_name("mla-core"), "--version", cwd=home).split() == ["mla-core", versions(site)["mla-core"]]
    device = "cpu" if "no GPU found" in info else "cuda"
    example = "".join(examples.program(ROOT / page, device) for page in ("README.md", "docs/layouts.md"))
    run(python, "-c", example, cwd=home)
    if original:
        platforms = os.pathsep.join(str(home / "ci" / "engines" / engine / "cpu") for engine in ("vllm", "sglang"))
        run(python, "-m", "ci.install.installed_engine", name, work / f"{name}-run", cwd=home, PYTHONPATH=platforms)
    found = versions(site)
    ran = "info, the examples and the engine ran" if original else "info and the examples ran"
    return f"{name}: installed both ways beside torch {found['torch']} and Triton {found['triton']}; {ran}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for engine in ("vllm", "sglang"):
        parser.add_argument(f"--{engine}", type=Path, metavar="PYTHON", help=f"of an environment that has {engine}")
    engines = {name: python.absolute() for name, python in vars(parser.parse_args()).items() if python}
    with tempfile.TemporaryDirectory() as folder:
        work, repository = Path(folder), Path(folder, "repository")
        snapshot(repository)
        shutil.copytree(repository / "ci", work / "home" / "ci")
        (work / "torch.txt").write_text(f"torch=={metadata.version('torch').partition('+')[0]}")
        wanted = sources(repository)
        run(UV, "build", "--out-dir", work / "dist", cwd=repository)  # By way of the source distribution.
        [wheel] = (work / "dist").glob("*.whl")
        check_wheel(wheel, wanted)
        routes = [f"git+{repository.as_uri()}", str(wheel)]

        def check(name: str, python: Path | None) -> str:
            arguments = name, python, work, routes[:: -1 if name == "vllm" else 1], wanted
            return processes.Runner().run(check_install, *arguments, log=work / f"{name}.log")

        with processes.side_by_side(2) as threads:
            for seen in threads.map(check, [*engines, "bare"], [*engines.values(), None]):
                print(seen, flush=True)
