"""The package as users install it. Nothing is downloaded: the dependencies are borrowed."""

import ast
import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import tomllib
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest

from tests.helpers import REPOSITORY

PROJECT = tomllib.loads((REPOSITORY / "pyproject.toml").read_text(encoding="utf-8"))


def shipped_files():
    """Each file of the source, under the path that it must have once installed."""
    files = {}
    for folder, home in [("lit_guide", "lit_guide"), ("callbacks", "lit_guide/callbacks")]:
        for path in (REPOSITORY / folder).rglob("*"):
            name = f"{home}/{path.relative_to(REPOSITORY / folder).as_posix()}"
            is_litter = "__pycache__" in name or "/." in name
            if path.is_file() and not is_litter and name != "lit_guide/callbacks":
                files[name] = path
    return files


def call(*command):
    """Runs it in the test's folder, with no way to import from the checkout."""
    path = [p for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if Path(p) != REPOSITORY]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(path)}
    done = subprocess.run(command, capture_output=True, text=True, timeout=240, env=environment)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


@pytest.fixture
def source(tmp_path):
    """A copy of the working tree, since a build writes into its source."""
    copy = tmp_path / "source"
    litter = shutil.ignore_patterns("__pycache__", ".*")
    for folder in ("lit_guide", "callbacks", "tests", "examples", "benchmarks"):
        shutil.copytree(REPOSITORY / folder, copy / folder, symlinks=True, ignore=litter)
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(REPOSITORY / name, copy)
    return copy


def build_wheel(source, *options):
    """With no option, `build` makes the source archive, and the wheel from that."""
    call(sys.executable, "-m", "build", "--no-isolation", "--outdir=dist", *options, source)
    (wheel,) = Path("dist").glob("*.whl")
    return wheel


def git_url(source):
    git = ("git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid")
    call(*git, "init")
    call(*git, "add", "--all")
    call(*git, "commit", "--no-gpg-sign", "--no-verify", "--message=Add the source")
    return "git+" + source.as_uri().replace("file://", "file://localhost")


def install(requirement):
    """Returns the site-packages and the command of a new environment that holds only it."""
    root = Path("environment").absolute()
    venv.create(root)
    paths = sysconfig.get_paths("venv", vars={"base": root, "platbase": root})
    packages, scripts = Path(paths["purelib"]), Path(paths["scripts"])
    # Python skips the .pth files of a folder added this way, and so the editable install.
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()), encoding="utf-8")
    offline = ("--no-deps", "--no-index", "--no-build-isolation", "--no-cache-dir")
    call(scripts / "python", "-m", "pip", "install", "--ignore-installed", *offline, requirement)
    return packages, scripts / "lit-guide"


@pytest.mark.slow
@pytest.mark.parametrize("release", [build_wheel, git_url])
def test_an_install_runs_the_demo_outside_the_checkout(release, source):
    packages, command = install(release(source))
    shutil.rmtree(source / "lit_guide")

    details = f"lit_guide-{PROJECT['project']['version']}.dist-info"
    assert {path.name for path in packages.iterdir()} == {"borrowed.pth", "lit_guide", details}
    files = (path for path in packages.glob("lit_guide/**/*") if path.is_file())
    installed = {path.relative_to(packages).as_posix() for path in files if path.suffix != ".pyc"}
    assert installed == set(shipped_files())
    assert "lit_guide/py.typed" in installed

    name, accuracy = call(command, "demo", "--trainer.max_epochs=2").stdout.split()[-2:]
    assert name == "test_accuracy"
    assert float(accuracy) > 0.8
    # Or the demo may have come from the checkout.
    shutil.rmtree(packages / "lit_guide")
    with pytest.raises(AssertionError, match="No module named 'lit_guide'"):
        call(command, "--help")


@pytest.mark.slow
def test_a_clone_without_symlinks_builds_the_same_wheel(source):
    link = source / "lit_guide" / "callbacks"
    link.unlink()
    link.write_text("../callbacks")
    with zipfile.ZipFile(build_wheel(source, "--wheel")) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert names == set(shipped_files())


def test_the_listed_packages_are_the_folders():
    modules = (name for name in shipped_files() if name.endswith(".py"))
    folders = {name.rpartition("/")[0].replace("/", ".") for name in modules}
    assert sorted(PROJECT["tool"]["setuptools"]["packages"]) == sorted(folders)


def test_every_import_is_declared():
    def canonical(requirement):
        return re.match(r"[\w-]+", requirement)[0].lower().replace("_", "-")

    extras = PROJECT["project"]["optional-dependencies"]
    requirements = PROJECT["project"]["dependencies"] + extras["demo"] + extras["plot"]
    declared = set(map(canonical, requirements))
    imported = set()
    for path in (path for path in shipped_files().values() if path.suffix == ".py"):
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported.update(alias.name.partition(".")[0] for alias in node.names)
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    imported -= {*sys.stdlib_module_names, "lit_guide"}
    homes = metadata.packages_distributions()
    assert "torch" in imported
    assert {name for name in imported if declared.isdisjoint(map(canonical, homes[name]))} == set()
