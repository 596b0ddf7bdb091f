"""A source archive of the checkout, and a wheel of the sampler alone that is built from it."""

import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
NEEDED = ["bench", "cmake", "configs", "csrc", "docs", "examples", "tests", "wcacl_fast"]
BUILT = shutil.ignore_patterns("__pycache__", "results", "*.so")


def files(root, folders):
    return {path.relative_to(root) for name in folders for path in (root / name).rglob("*") if path.is_file()}


def build(hook, source, destination, **variables):
    """Calls the build back end as pip does."""
    tools = sysconfig.get_path("scripts") + os.pathsep + os.environ["PATH"]
    return subprocess.run(
        [sys.executable, "-c", f"from setuptools import build_meta; build_meta.{hook}({str(destination)!r})"],
        cwd=source,
        env=os.environ | {"PATH": tools, "WCACL_SAMPLER_ONLY": "1"} | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A copy, since the file list of an earlier build would hide a gap in MANIFEST.in."""
    copy = tmp_path_factory.mktemp("checkout")
    for path in ROOT.iterdir():
        if path.name in NEEDED:
            shutil.copytree(path, copy / path.name, ignore=BUILT)
        elif path.is_file():
            shutil.copy(path, copy)
    return copy


@pytest.fixture(scope="module")
def unpacked(checkout, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sdist")
    result = build("build_sdist", checkout, folder)
    assert result.returncode == 0, result.stdout
    subprocess.run(["tar", "xf", *folder.glob("*.tar.gz")], cwd=folder, check=True)
    return next(path for path in folder.iterdir() if path.is_dir())


def test_the_source_archive_is_complete(checkout, unpacked):
    assert files(unpacked, NEEDED) == files(checkout, NEEDED)


def test_a_missing_compiler_is_named_without_a_traceback(unpacked, tmp_path):
    result = build("build_wheel", unpacked, tmp_path, PATH="", CXX="")
    assert result.returncode and "Traceback" not in result.stdout
    assert result.stdout.splitlines()[-1].startswith("error: wcacl-fast needs a C++17 compiler")


def test_the_sampler_s_wheel_is_complete_and_runs_with_numpy_alone(checkout, unpacked, tmp_path):
    result = build("build_wheel", unpacked, tmp_path)
    assert result.returncode == 0, result.stdout
    site = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    sampler = Path("wcacl_fast", "_sampler" + sysconfig.get_config_var("EXT_SUFFIX"))
    assert files(site, ["wcacl_fast"]) == files(checkout, ["wcacl_fast"]) | {sampler}
    assert all((site / "wcacl_fast" / name).exists() for name in ("py.typed", "_sampler.pyi", "_kernels.pyi"))

    for path in Path(np.__file__).parents[1].glob("numpy*"):
        (site / path.name).symlink_to(path)

    def run(*arguments):  # -S hides every installed package
        return subprocess.check_output([sys.executable, "-ES", *arguments], cwd=site, text=True)

    script = "import wcacl_fast as w; print(w.__file__, len(w.Curriculum(2).propose()))"
    assert run("-c", script).split() == [str(site / "wcacl_fast" / "__init__.py"), "6"]
    assert "train" in run("-m", "wcacl_fast", "--help")

    for library in ("onnxruntime", "tokenizers"):  # which are all that serving adds
        (site / library).symlink_to(Path(np.__file__).parents[1] / library)
    export = ROOT / "tests" / "stored" / "exports" / "0.1.0-finished.onnx"
    script = (
        f"from wcacl_fast import serving; print(serving.load({str(export)!r}).predict([('?', 'a')], 'qa'))"
    )
    assert "'prediction'" in run("-c", script)
