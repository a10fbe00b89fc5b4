"""Builds small C++ programs against the recorder's own sources."""

import os
import subprocess

from support.samples import ROOT


def build_with_recorder(source, output, *flags):
    recorder = sorted((ROOT / "native/recorder").glob("*.cpp"))
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, "-std=c++17", "-pthread", f"-I{ROOT / 'native'}", *flags]
    subprocess.run([*command, source, *recorder, "-o", output], check=True)
    return output
