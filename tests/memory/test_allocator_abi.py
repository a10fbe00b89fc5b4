import importlib.util
import subprocess
from pathlib import Path

from support.samples import ROOT


def test_our_mirror_agrees_with_the_installed_torch(tmp_path):
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source, program = Path(__file__).with_name("allocator_abi_check.cpp"), tmp_path / "check"
    includes = [f"-I{ROOT / 'native'}", f"-I{torch / 'include'}"]
    libraries = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ldl"]
    flags = ["-std=c++20", "-DNDEBUG"]  # torch's assertions would need its choice of std::string
    subprocess.run(["c++", *flags, *includes, source, "-o", program, *libraries], check=True)
    assert subprocess.run([program]).returncode == 0
