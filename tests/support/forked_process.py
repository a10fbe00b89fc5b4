"""A `Popen` whose process is forked by fork_server/, in place of a new `python job.py`."""

import atexit
import json
import os
import select
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ADDRESS_VARIABLE = "TESTS_FORK_SERVER"
_SERVER_FOLDER = Path(__file__).with_name("fork_server")
_SERVER_SETTINGS = {"OMP_NUM_THREADS": "1", "PYTHONPATH": str(_SERVER_FOLDER)}
_RANKSCOPE = [sys.executable, "-m", "rankscope"]
_MAIN_PROGRAM = "/proc/self/fd/200"
_READ_AT_START = ("LD_", "MALLOC_", "GLIBC_", "OMP_", "MKL_", "PYTHON", "TORCH_", "PYTORCH_", "LC_")


def is_supported():
    """The server waits on process descriptors, which only Linux 5.3 and later have."""
    try:
        os.close(os.pidfd_open(os.getpid()))
    except (AttributeError, OSError):
        return False
    return True


def can_fork(command, folder, environment):
    """Whether it is `python -m rankscope`, or `python script.py` that needs torch."""
    server_environment = {**os.environ, **_SERVER_SETTINGS}
    for name, value in environment.items():
        is_read_at_start = name.startswith(_READ_AT_START) and name != "PYTHONPATH"
        if is_read_at_start and value != server_environment.get(name):
            return False
    return is_supported() and (command[:3] == _RANKSCOPE or _needs_torch(command, folder))


def _needs_torch(command, folder):
    if command[0] != sys.executable or len(command) < 2 or not command[1].endswith(".py"):
        return False
    script = Path(folder, command[1])
    return script.is_file() and b"torch" in script.read_bytes()


def _runs_a_job_that_needs_torch(command, folder):
    if command[:4] == [*_RANKSCOPE, "demo"]:
        return True
    is_run = command[:4] == [*_RANKSCOPE, "run"] and "--" in command[:-1]
    return is_run and _needs_torch(command[command.index("--") + 1 :], folder)


def server_address():
    """Starts the server unless a parent process has. Requests queue up while it imports torch."""
    if ADDRESS_VARIABLE in os.environ:
        return os.environ[ADDRESS_VARIABLE]
    folder = tempfile.mkdtemp(prefix="fork-server-")
    environment = {**os.environ, **_SERVER_SETTINGS}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
        listener.bind(f"{folder}/socket")
        listener.listen()
        # Python sets up its streams for the kind of file that it finds, and a job's are pipes.
        server = subprocess.Popen(
            [sys.executable, _MAIN_PROGRAM, str(listener.fileno())],
            env=environment,
            pass_fds=[listener.fileno()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    atexit.register(_stop_server, server, folder)
    os.environ[ADDRESS_VARIABLE] = f"{folder}/socket"
    return os.environ[ADDRESS_VARIABLE]


def _stop_server(server, folder):
    server.kill()
    sys.stderr.write(server.communicate()[1].decode())
    shutil.rmtree(folder)


class ForkedProcess(subprocess.Popen):
    """It needs `cwd`, `env` and three pipes, and always leads a new session."""

    def _execute_child(self, args, _program, _preexec, _close, _pass, cwd, env, *rest):
        pipes = rest[3:9]
        stdin, _, _, stdout, _, stderr = pipes
        request = {"command": args, "cwd": os.path.abspath(cwd), "environment": env}
        request["forks_its_job"] = _runs_a_job_that_needs_torch(args, cwd)
        self._server = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self._server.connect(server_address())
        message = json.dumps(request, default=os.fspath).encode()
        socket.send_fds(self._server, [message], [stdin, stdout, stderr])
        self._close_pipe_fds(*pipes)
        self.pid = self._receive_number()

    def poll(self):
        return self._status_within(0)

    def wait(self, timeout=None):
        if self._status_within(timeout) is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def _status_within(self, timeout):
        if timeout is not None:
            timeout = max(timeout, 0)
        if self.returncode is None and select.select([self._server], [], [], timeout)[0]:
            with self._server:
                self.returncode = self._receive_number()
        return self.returncode

    def _receive_number(self):
        message = self._server.recv(32)
        assert message, "the fork server has died; its error is printed after the tests"
        return int(message)
