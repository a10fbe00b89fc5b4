import importlib.util
import subprocess
from pathlib import Path

from support.native_programs import BUILD, compile_cached


def test_our_mirror_agrees_with_the_installed_torch():
    torch = Path(importlib.util.find_spec("torch").origin).parent
    source = Path(__file__).with_name("allocator_abi_check.cpp")
    libraries = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-lc10", "-ldl"]
    flags = ["-std=c++20", "-DNDEBUG"]  # torch's assertions would need its choice of std::string
    program = compile_cached(
        BUILD / "allocator_abi_check", [source], *flags, f"-I{torch / 'include'}", *libraries
    )
    assert subprocess.run([program]).returncode == 0
