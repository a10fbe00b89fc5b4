"""Builds the C++ programs that tests need, and keeps them under build/ until a source changes."""

import fcntl
import json
import os
import re
import subprocess
from pathlib import Path

from support.samples import ROOT

BUILD = ROOT / "build/tests"


def compile_cached(target, sources, *flags):
    """Returns the target. With `-fsyntax-only` there is none, and only the success is kept."""
    # As one unit, which reads the standard headers once and not a dozen times.
    inputs = [*(f"-include{source}" for source in sources[1:]), *sources[:1]]
    compiler = os.environ.get("CXX", "c++")
    command = [compiler, "-std=c++17", f"-I{ROOT / 'native'}", *inputs, *flags, "-o", target]
    command = [str(word) for word in command]
    target.parent.mkdir(parents=True, exist_ok=True)
    rule = Path(f"{target}.d")
    with open(f"{target}.built", "a+") as stamp:
        fcntl.flock(stamp, fcntl.LOCK_EX)  # another test process may want the same program
        stamp.seek(0)
        is_present = target.exists() or "-fsyntax-only" in flags
        if not (is_present and rule.exists() and stamp.read() == _state_of(command, rule)):
            stamp.truncate(0)
            done = subprocess.run([*command, "-MD", "-MF", rule], capture_output=True, text=True)
            assert done.returncode == 0, done.stderr
            stamp.write(_state_of(command, rule))
    return target


def _state_of(command, rule):
    """The command, and the age of each file that the compiler's make rule names."""
    words = re.findall(r"(?:\\ |[^\s\\])+", rule.read_text().partition(": ")[2])
    files = [Path(word.replace("\\ ", " ")) for word in words]
    return json.dumps([command, [file.stat().st_mtime_ns for file in files if file.exists()]])


def build_with_recorder(source, output, *flags):
    recorder = sorted((ROOT / "native/recorder").glob("*.cpp"))
    return compile_cached(output, [source, *recorder], "-pthread", *flags)
