"""Builds the stand-ins in tests/gpu/native, and talks to the process that hosts them."""

import fcntl
import functools
import json
import os
import shutil
import subprocess
import sys
import textwrap
import time

import rankscope
from rankscope.core.capture.settings import DETAILS
from support.native_programs import compile_cached
from support.samples import ROOT

# They are unpacked under build/ and not installed, so torch can never load them.
WHEELS = {
    12: ["nvidia-cuda-cupti-cu12==12.8.90", "nvidia-cuda-runtime-cu12==12.8.90"],
    13: ["nvidia-cuda-cupti==13.0.85", "nvidia-cuda-runtime==13.0.96"],
}
COMPILER_HEADERS = "nvidia-cuda-crt==13.0.88"  # CUDA 12 has them only in a 40 MB wheel
BUILD = ROOT / "build/gpu-standins"
SOURCES = ROOT / "tests/gpu/native"
SHIPPED = [
    path
    for folder in ("recorder", "cupti", "nccl")
    for path in sorted((ROOT / "native" / folder).glob("*.cpp"))
    if path.name != "bindings.cpp"
]
LONGEST_WAIT_S = 60
NEVER_NS = 10**15
_JOB_START = f"""
import contextlib, importlib, json, os, select, subprocess, sys, time, types
from unittest import mock
import torch, torch.distributed as dist, rankscope
sys.path.append({str(ROOT / "tests")!r})
from support.pretend_cuda import *
"""


@functools.cache
def toolkit(major):
    folder = BUILD / f"cuda{major}"
    wheels = [*WHEELS[major], COMPILER_HEADERS]
    BUILD.mkdir(parents=True, exist_ok=True)
    with (BUILD / f"cuda{major}.txt").open("a+") as unpacked:
        fcntl.flock(unpacked, fcntl.LOCK_EX)
        unpacked.seek(0)
        if unpacked.read().split() != wheels:
            shutil.rmtree(folder, ignore_errors=True)
            pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--target"]
            subprocess.run([*pip, folder, *wheels], check=True)
            unpacked.truncate(0)
            unpacked.write("\n".join(wheels))
    return folder


def real_cupti(major):
    return next(toolkit(major).glob(f"nvidia/*/lib/libcupti.so.{major}"))


def cuda_flags(major):
    includes = sorted(toolkit(major).glob("nvidia/*/include"))
    return [f"-isystem{one}" for one in includes] + [f'-DREAL_CUPTI="{real_cupti(major)}"']


def build(name, sources, *flags):
    return compile_cached(BUILD / name, sources, f"-I{SOURCES}", "-g1", *flags, "-pthread", "-ldl")


def library(folder, name, sources, *flags):
    return build(f"{folder}/{name}", sources, "-shared", "-fPIC", f"-Wl,-soname,{name}", *flags)


def _sanitized(sanitizer):
    return [f"-fsanitize={sanitizer}", "-fno-sanitize-recover=all"] if sanitizer else []


def cupti_library(major, sanitizer=""):
    sources = [SOURCES / "cupti_standin.cpp"]
    flags = [*cuda_flags(major), *_sanitized(sanitizer)]
    return library(sanitizer or "plain", f"libcupti.so.{major}", sources, *flags)


def driver_library():
    return library("plain", "libcuda.so.1", [], "-xc++", os.devnull)


def standin_environment(**extra):
    """For a job that uses support/pretend_cuda.py."""
    torch_cuda = library("plain", "libtorch_cuda.so", [SOURCES / "torch_cuda_standin.cpp"])
    libraries = {"DRIVER": driver_library(), "CUPTI": cupti_library(13), "TORCH_CUDA": torch_cuda}
    return {**{f"STANDIN_{name}": str(path) for name, path in libraries.items()}, **extra}


def standin_job(*parts):
    return _JOB_START + "".join(map(textwrap.dedent, parts))


def wait_until(condition):
    deadline = time.monotonic() + LONGEST_WAIT_S
    while not condition():
        assert time.monotonic() < deadline, "it did not happen"
        time.sleep(0.01)


class Host:
    """tests/gpu/native/host.cpp, recording rank 0 of 1. A sanitizer's report fails the test."""

    def __init__(self, folder, sanitizer, major):
        self.folder, self.sanitizer, self.major = folder, sanitizer, major
        program = build(
            f"{sanitizer or 'plain'}/host", [SOURCES / "host.cpp", *SHIPPED], *_sanitized(sanitizer)
        )
        self._errors = folder / "stderr.txt"
        with self._errors.open("w") as errors:
            self._process = subprocess.Popen(
                [program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=errors, text=True
            )

    def __call__(self, *words):
        print(*words, file=self._process.stdin, flush=True)
        answer = self._process.stdout.readline().strip()
        assert answer, self._errors.read_text()
        return int(answer) if answer.lstrip("-").isdecimal() else answer

    def play(self, commands):
        """Many commands for the stand-in libcupti, without a round trip for each."""
        script = self.folder / "commands.txt"
        script.write_text("\n".join(commands))
        self("play", script)

    def record(self, detail="always"):
        group = self("record", self.folder / "rank0.rsdump", DETAILS.index(detail))
        process = {"token": "host", "rank": 0, "world_size": 1, "standing": 2}
        members = {"name": "0", "members": [0], "generation": 0, "description": "default_pg"}
        self("fact", json.dumps({"kind": "process", **process}))
        self("fact", json.dumps({"kind": "group", "id": group, **members}))

    def load_cupti(self):
        assert self("load", driver_library()) == 0
        assert self("load", cupti_library(self.major, self.sanitizer)) == 0

    def attach(self, stall_ns=NEVER_NS, window_ns=NEVER_NS, drain_ns=0, patience_ns=NEVER_NS):
        return self("attach", stall_ns, window_ns, drain_ns, patience_ns)

    def terminate(self):
        """As NCCL's watchdog does: with an exception that nothing catches."""
        self._process.communicate("terminate\n", timeout=LONGEST_WAIT_S)
        assert "what():  CUDA error" in self._errors.read_text()
        self._errors.write_text("")

    def load(self):
        return rankscope.load(self.folder / "rank0.rsdump")

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        if not self._process.stdin.closed:
            self._process.communicate(timeout=LONGEST_WAIT_S)
        assert self._errors.read_text() == ""
