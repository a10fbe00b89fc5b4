"""Imports torch and rankscope once, and forks a job for each request of `support.forked_process`.

The server lives in the interpreter's start-up. A forked child returns from here, and the
interpreter then runs the job as its main program. So no frame of ours lies under the job's stack,
and uncaught exceptions, exit handlers and the exit status are the interpreter's own work.
"""

import atexit
import contextlib
import ctypes
import gc
import importlib
import importlib.util
import json
import marshal
import os
import select
import socket
import subprocess
import sys
import tempfile
import threading
import traceback
import weakref

HERE = os.path.dirname(__file__)
MAIN_PROGRAM_FD = int(os.path.basename(sys.argv[0]))  # we were started as /proc/self/fd/N
LARGEST_REQUEST = 1 << 20
FEW_HOLES, MOST_FILLINGS = 200, 100
PRELOADED = (
    *("torch", "torch._dynamo", "torch._dynamo.backends.common", "torch.multiprocessing"),
    *("numpy.ma", "rankscope.cli", "rankscope.commands.run"),
)
# The command's own exit would only copy the server's pages in order to free them.
RUN_COMMAND = """
import atexit, os, sys
from rankscope.cli import main
status = main()
atexit._run_exitfuncs()
os._exit(status)
"""


def preload():
    """Taking torch apart at exit costs more than most jobs, so that is left out."""
    early_modules = set(sys.modules)
    preloaded = {}

    @atexit.register  # the first to be registered is the last to run
    def hide_from_finalization():
        for name in preloaded:
            sys.modules.pop(name, None)

    for name in PRELOADED:
        importlib.import_module(name)
    catalog = sys.modules["rankscope.catalog"]
    for listing in (catalog.sources, catalog.readers, catalog.analyzers, catalog.explainers):
        listing()
    for finalizer in list(weakref.finalize._registry):  # they unregister torch's operators
        finalizer.atexit = False
    preloaded.update({name: sys.modules[name] for name in set(sys.modules) - early_modules})
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(preloaded))
    libc = ctypes.CDLL(None)
    libc.on_exit(libc._exit, None)  # handlers run newest first, so the job's still run
    gc.freeze()
    fill_the_heaps_holes(libc)


def fill_the_heaps_holes(libc):
    """A job would copy a page for each hole that it uses, and `mallinfo` would visit them all."""

    class Counters(ctypes.Structure):
        _fields_ = (("arena", ctypes.c_int), ("holes", ctypes.c_int), ("rest", ctypes.c_int * 8))

    if hasattr(libc, "mallinfo"):
        libc.mallinfo.restype = Counters
        for _ in range(MOST_FILLINGS):
            if (holes := libc.mallinfo().holes) < FEW_HOLES:
                break
            for _ in range(max(holes, 2000)):
                libc.malloc(24)


def serve(listener):
    """Returns only in a child, with the child's request."""
    jobs = {}
    while True:
        for ready in select.select([sys.stdin, listener, *jobs], [], [])[0]:
            if ready is sys.stdin:  # the tests have ended
                os._exit(0)
            if ready is not listener:
                report_exit(*jobs.pop(ready))
                os.close(ready)
                continue
            client, _ = listener.accept()
            message, stdio, _, _ = socket.recv_fds(client, LARGEST_REQUEST, 3)
            if pid := os.fork():
                jobs[os.pidfd_open(pid)] = pid, client
                for descriptor in stdio:
                    os.close(descriptor)
                continue
            request = json.loads(message)
            enter(request, stdio)
            client.send(str(os.getpid()).encode())
            for connection in [listener, client, *(other for _, other in jobs.values())]:
                connection.close()
            for descriptor in jobs:
                os.close(descriptor)
            return request


def report_exit(pid, client):
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with client, contextlib.suppress(OSError):
        client.send(str(status).encode())


def enter(request, stdio):
    os.setsid()
    os.chdir(request["cwd"])
    for target, descriptor in enumerate(stdio):
        os.dup2(descriptor, target)
        os.close(descriptor)


def become(command, environment):
    """Does what the start of `python job.py` or `python -m rankscope` would have done by now."""
    os.environ.clear()
    os.environ.update(environment)
    forget_the_server()
    sys.orig_argv = command
    if command[1] == "-m":
        sys.argv = command[2:]
        set_main_program(RUN_COMMAND, "<string>", os.getcwd())
    else:
        sys.argv = command[1:]
        script = sys.modules["__main__"].__file__ = os.path.abspath(command[1])
        with open(script, "rb") as source:
            set_main_program(source.read(), script, os.path.dirname(script))
    folders = environment.get("PYTHONPATH", "").split(os.pathsep)
    sys.path[:0] = [os.path.abspath(folder) for folder in folders if folder]
    this_module = sys.modules.pop("sitecustomize")
    if importlib.util.find_spec("sitecustomize"):
        importlib.import_module("sitecustomize")
    sys.modules.setdefault("sitecustomize", this_module)


def forget_the_server():
    tempfile.tempdir = None
    threading.main_thread()._set_native_id()
    sys.modules["multiprocessing.process"].ORIGINAL_DIR = os.getcwd()
    sys.modules["torch"].default_generator.seed()
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()


def set_main_program(source, filename, folder):
    """The interpreter runs a compiled file, and puts the file's folder first on `sys.path`."""
    code = compile(source, filename, "exec", dont_inherit=True)
    with tempfile.TemporaryFile(dir=folder) as compiled:
        compiled.write(importlib.util.MAGIC_NUMBER + bytes(12) + marshal.dumps(code))
        os.dup2(compiled.fileno(), MAIN_PROGRAM_FD, inheritable=False)


def become_supervisor(command, environment):
    """`rankscope run` gets a child that waits, and that stands in for its `Popen` of the job."""
    from_supervisor, to_job = os.pipe()
    job_pid = os.fork()
    if not job_pid:
        os.close(to_job)
        with open(from_supervisor) as pipe:
            request = pipe.read()
        if not request:
            os._exit(0)
        become(*json.loads(request))
        return
    os.close(from_supervisor)
    execute_child = subprocess.Popen._execute_child

    def start_job(process, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest):
        if "PYTHON_RANKSCOPE" not in (env or ()):
            return execute_child(
                process, args, executable, preexec_fn, close_fds, pass_fds, cwd, env, *rest
            )
        assert preexec_fn is None, "the fork server cannot run a preexec_fn in the job"
        subprocess.Popen._execute_child = execute_child
        with open(to_job, "w") as pipe:
            json.dump([args, env], pipe)
        process.pid, process._child_created = job_pid, True
        return None

    subprocess.Popen._execute_child = start_job
    become(command, environment)


def main():
    sys.path.remove(HERE)
    preload()
    request = serve(socket.socket(fileno=int(sys.argv[1])))
    start = become_supervisor if request["forks_its_job"] else become
    start(request["command"], request["environment"])


try:
    main()
except BaseException:
    traceback.print_exc()  # the site module would print one line, and go on
    os._exit(1)
