"""Scripts that must print and end alike with and without recording."""

PYTHON_PRELUDE = """
import asyncio, atexit, concurrent.futures, copy, faulthandler, gc, inspect, logging
import multiprocessing as mp, os, pickle, signal, subprocess, sys, threading, traceback, warnings
import weakref
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
def fail(*_):
    raise ValueError("failed")
def show(work):
    try:
        print(work())
    except BaseException:
        traceback.print_exc()
def in_child(target, method="fork"):
    child = mp.get_context(method).Process(target=target)
    child.start()
    child.join()
    print(child.exitcode)
"""

PYTHON = {
    "print": "print('out'); print('error', file=sys.stderr)",
    "uncaught error": "fail()",
    "chained error": "try:\n  fail()\nexcept ValueError as error:\n  raise KeyError(1) from error",
    "syntax error": "exec('1 +')",
    "recursion": "def deep():\n  deep()\ndeep()",
    "an error that cannot be printed": "class Odd(Exception):\n  __str__ = fail\nraise Odd",
    "sys.exit": "sys.exit(3)",
    "sys.exit with a text": "sys.exit('no data')",
    "sys.exit with a tuple": "sys.exit((3,))",
    "sys.exit with a large number": "sys.exit(1 << 70)",
    "sys.exit misused": "sys.exit(1, 2)",
    "sys.exit caught": "show(lambda: sys.exit(2)); show(quit)",
    "sys.exit while handling": "try:\n  fail()\nexcept ValueError:\n  show(lambda: sys.exit(1))",
    "sys.exit on a thread": "threading.Thread(target=sys.exit, args=[4]).start()",
    "sys.exit as a method": "class App:\n  stop = sys.exit\nApp().stop(5)",
    "sys.exit replaced": "sys.exit = print\nsys.exit(1)",
    "a subclass of SystemExit": "class Stop(SystemExit):\n  pass\nraise Stop(6)",
    "exit()": "exit(7)",
    "os._exit": "atexit.register(print); print('lost or not'); os._exit(status=8)",
    "os._exit misused": "show(os._exit); show(lambda: os._exit('1'))",
    "the exits' looks": """
for function in (sys.exit, os._exit):
    print(function, inspect.isbuiltin(function), inspect.signature(function), function.__doc__)
    print(pickle.loads(pickle.dumps(function)) is function is copy.deepcopy(function))
print(sys.excepthook is sys.__excepthook__, type(exit).__call__.__qualname__)
""",
    "own excepthook": "sys.excepthook = lambda *error: print(error[1])\nfail()",
    "failing excepthook": "sys.excepthook = fail\n{}[0]",
    "own audit hook": "sys.addaudithook(lambda name, _: name == 'x' and print(1))\nsys.audit('x')",
    "logged error": "try:\n  fail()\nexcept ValueError:\n  logging.exception('failed')",
    "a handled error is freed": """
class Large: pass
def work(large):
    print(weakref.finalize(large, print, "freed").alive)
    fail()
gc.disable()
show(lambda: work(Large()))
print("after")
""",
    "atexit": "atexit.register(print, 'last'); atexit.register(fail); sys.exit(2)",
    "finalizers": "class Late:\n  def __del__(self, say=print):\n    say('late')\nlate = Late()",
    "warnings as errors": "warnings.simplefilter('error'); gc.collect(); warnings.warn('old')",
    "error on a thread": "threading.Thread(target=fail, name='worker').start()",
    "threads": "print([thread.name for thread in threading.enumerate()])",
    "a daemon thread": "threading.Thread(target=threading.Event().wait, daemon=True).start()",
    "thread pool": "show(concurrent.futures.ThreadPoolExecutor().submit(fail).result)",
    "asyncio": "async def main():\n  await asyncio.sleep(0)\n  sys.exit(9)\nasyncio.run(main())",
    "ctrl-c": "signal.raise_signal(signal.SIGINT)",
    "sigterm": "os.kill(os.getpid(), signal.SIGTERM); signal.pause()",
    "sigalrm": "signal.setitimer(signal.ITIMER_REAL, 0.001); signal.pause()",
    "a timeout by alarm": (
        "signal.signal(signal.SIGALRM, fail); show(lambda: signal.raise_signal(signal.SIGALRM))"
    ),
    "sigpipe": """
signal.signal(signal.SIGPIPE, signal.SIG_DFL)
reader, writer = os.pipe()
os.close(reader), os.write(writer, b"x")
""",
    "signal handlers' looks": (
        "print([signal.getsignal(number) for number in sorted(signal.Signals)])\n"
        "print(signal.pthread_sigmask(signal.SIG_BLOCK, ()))"
    ),
    "abort": "os.abort()",
    "fork": "child = os.fork() or sys.exit(4)\nprint(os.waitpid(child, 0)[1])",
    "no child of ours": "show(os.wait)",
    "execv": "os.execv('/bin/sh', ['sh', '-c', 'echo new; exit 5'])",
    "a failed exec": "show(lambda: os.execvp('no-such-program', ['x']))",
    "a child's signals and files": (
        "os.system('grep -E \"SigBlk|SigIgn\" /proc/self/status; ls /proc/self/fd')"
    ),
    "another python": "subprocess.run([sys.executable, '-c', 'print(42)'])",
    "a child that fails": "in_child(fail)",
    "a child that exits": "in_child(lambda: sys.exit(3))",
    "a child that is terminated": "in_child(lambda: signal.raise_signal(signal.SIGTERM))",
    "a child that cannot start": "show(lambda: in_child(lambda: 0, 'spawn'))",
    "a process's attributes": "in_child(lambda: print(sorted(vars(mp.current_process()))))",
    "process pool": "with mp.get_context('fork').Pool(1) as pool:\n  print(pool.map(abs, [-1]))",
    "chdir and umask": "os.chdir('/'); print(os.getcwd(), os.umask(0))",
    "closed descriptors": "os.closerange(3, 256); gc.collect(); print(open(__file__).fileno())",
    "closed streams": "sys.stdout.close(); sys.stderr = None; fail()",
    "a trace function": "print(sys.gettrace(), sys.getprofile(), sys.getrecursionlimit())",
}

TORCH_IMPORTS = "import torch, torch._dynamo"
TORCH_PRELUDE = f"""{PYTHON_PRELUDE}
import datetime, torch, torch.distributed as dist
torch.manual_seed(0)
model = torch.nn.Linear(4, 2)
optimizer = torch.optim.Adam(model.parameters())
def train(model=model, batches=[torch.ones(3, 4)] * 3):
    for batch in batches:
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [weight.tolist() for weight in model.parameters()], torch.rand(1).item()
def join():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
"""

TORCH = {
    "training": "print(train())",
    "a caught error in a cycle": """
def raise_own():
    error = KeyError()
    gc.collect(0)  # so that a full collection clears the traceback before the error
    raise error
train()
gc.collect()
try:
    raise_own()
except KeyError:
    pass
gc.collect()
""",
    "an operator's error": "model(torch.ones(3))",
    "an optimizer's error": "optimizer.step(fail)",
    "pickling a model": (
        "train(); print(pickle.loads(pickle.dumps((model, optimizer))), copy.deepcopy(model))"
    ),
    "saving": "train(); torch.save(model.state_dict(), 'saved'); print(torch.load('saved'))",
    "saving's error": "torch.save(model, '/no/such/folder/saved')",
    "a loader with workers": (
        "print(train(model, torch.utils.data.DataLoader(torch.ones(4, 4), 2, num_workers=1)))"
    ),
    "evaluation": "with torch.no_grad():\n  print(model.eval()(torch.ones(4)))\n  fail()",
    "torch.profiler": """
with torch.profiler.profile() as profiler:
    train()
print(sorted({event.name for event in profiler.events()}))
""",
    "ddp": "join(); print(train(ddp := torch.nn.parallel.DistributedDataParallel(model))); del ddp",
    "collectives": "join(); dist.all_reduce(x := torch.ones(2)); dist.barrier(); print(x)",
    "a refused collective": "join(); dist.broadcast(torch.ones(1), 5)",
    "joining twice": "join(); show(join); dist.destroy_process_group(); join()",
    "a refused group": "join(); dist.new_group([3])",
    "torch's functions' looks": """
class Holder:
    make = staticmethod(dist.new_group)
for function in (dist.init_process_group, Holder().make, torch.save, mp.Process.start):
    print(pickle.loads(pickle.dumps(function)) is function, inspect.signature(function))
print(pickle.loads(pickle.dumps(torch.__spec__)).name)
""",
    "mp.start_processes": """
try:
    torch.multiprocessing.start_processes(fail, start_method="fork")
except Exception as error:
    print(error)
""",
    "all signals blocked": """
train()
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
os.kill(os.getpid(), signal.SIGUSR1)
print(signal.sigwait([signal.SIGUSR1]))
""",
}
