"""A wheel built from the sdist, and an install from a git URL, each work away from the checkout."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import cuflash

ROOT = Path(__file__).parents[2]


def run(*command, cwd, **environment):
    # Inside a git hook, GIT_DIR and its kin would point git at the real repository.
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("GIT_")}
    result = subprocess.run(command, cwd=cwd, env=inherited | environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def files(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder) for path in paths}


def wheel(tree):
    pytest.importorskip("build")
    run(sys.executable, "-m", "build", "--no-isolation", cwd=tree)
    return str(next(tree.glob("dist/*.whl")))


def git_url(tree):
    if not shutil.which("git"):
        pytest.skip("needs git")
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid")
    for command in (["init"], ["add", "."], [*identity, "commit", "-m", "Snapshot"]):
        run("git", *command, cwd=tree, GIT_CONFIG_GLOBAL=os.devnull)
    return f"git+{tree.as_uri()}"


@pytest.mark.parametrize("package", [wheel, git_url])
def test_an_installed_copy_is_complete_and_runs_the_demo(tmp_path, package):
    pytest.importorskip("pip")
    tree, site = tmp_path / "tree", tmp_path / "site"
    for folder in ("cuflash", "cuda_src", "tests", "benchmarks", "examples"):
        shutil.copytree(ROOT / folder, tree / folder, ignore=shutil.ignore_patterns("__pycache__", "*.npz"))
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, tree)
    expected = files(tree / "cuflash") | {"cuda_src" / path for path in files(tree / "cuda_src")}

    offline = ("--no-index", "--no-deps", "--no-build-isolation", "--no-cache-dir")
    run(sys.executable, "-m", "pip", "install", *offline, "--target", site, package(tree), cwd=tmp_path)
    assert {path.name for path in site.iterdir()} == {"cuflash", f"cuflash-{cuflash.__version__}.dist-info"}
    assert files(site / "cuflash") == expected

    def python(*arguments):
        return run(sys.executable, *arguments, cwd=tmp_path, PYTHONPATH=str(site))

    sources = python("-c", "from cuflash._gpu.source import SOURCES; print(SOURCES)")
    assert Path(sources.strip()) == site / "cuflash" / "cuda_src"
    assert "correct" in python("-m", "cuflash", "demo", "--length", "256")
