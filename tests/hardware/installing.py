"""Puts rankscope, and whatever of its needs this Python lacks, into build/hardware/site."""

import re
import shutil
import subprocess
import sys
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/hardware"
PIP = [sys.executable, "-m", "pip", "--quiet", "--disable-pip-version-check"]
PLATFORMS = ("manylinux_2_28", "manylinux_2_17", "manylinux2014", "manylinux2010", "manylinux1")
COME_WITH_TORCH = ("numpy",)
NOT_USED_HERE = ("perfetto", "shtab", "textual")


def requirements():
    text = (ROOT / "pyproject.toml").read_text()
    listed = re.search(r"(?ms)^dependencies = \[(.*?)^\]", text)[1]
    by_name = {re.match(r"[\w-]+", line)[0]: line for line in re.findall(r'"(.+?)"', listed)}
    return {name: line for name, line in by_name.items() if name not in NOT_USED_HERE}


def is_installed(name):
    try:
        metadata.version(name)
    except metadata.PackageNotFoundError:
        return False
    return True


def fetch_wheels(python_version):
    wanted = [line for name, line in requirements().items() if name not in COME_WITH_TORCH]
    platforms = [f"--platform={platform}_x86_64" for platform in PLATFORMS]
    options = ["--only-binary=:all:", f"--python-version={python_version}", *platforms]
    subprocess.run([*PIP, "download", *options, "--dest", BUILD / "wheels", *wanted], check=True)


def require_gpu():
    if not is_installed("torch"):
        sys.exit(f"FAILED: {sys.executable} lacks torch. Install it, or set PYTHON.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"FAILED: these checks need an NVIDIA GPU; torch {torch.__version__} finds none.")


def install():
    if absent := [name for name in ("scikit-build-core", "nanobind") if not is_installed(name)]:
        sys.exit(f"FAILED: {sys.executable} lacks {', '.join(absent)}, which the build needs.")
    shutil.rmtree(BUILD / "site", ignore_errors=True)
    absent = [line for name, line in requirements().items() if not is_installed(name)]
    wheels = BUILD / "wheels"
    if absent and not wheels.is_dir():
        version = ".".join(map(str, sys.version_info[:2]))
        sys.exit(
            f"FAILED: {sys.executable} lacks {', '.join(absent)}. Install that, or bring the "
            f"build/hardware/wheels that `tests/hardware/run wheels {version}` makes."
        )
    offline = ["--no-index", "--no-deps", "--no-build-isolation"]
    sources = ["--find-links", wheels, *absent] if absent else []
    folders = ["--target", BUILD / "site", f"--config-settings=build-dir={BUILD / 'cmake'}"]
    subprocess.run([*PIP, "install", *offline, *folders, *sources, ROOT], check=True)


if __name__ == "__main__":
    if sys.argv[1] == "wheels":
        fetch_wheels(sys.argv[2])
    else:
        require_gpu()
        install()
