"""Runs many short scripts as main programs, each forked from one interpreter.

A scene costs a few milliseconds where a new interpreter under `rankscope run` costs a second. It is
armed by the same sitecustomize, with the same variables, and ends by the interpreter's own exit.
"""

import json
import sys
import textwrap

from support.jobs import Job, finish, write_script

STAGE = """
import gc, json, os, sys, types
{imports}
from rankscope import catalog, sessions
from rankscope.core.capture import session
from rankscope.core.capture.settings import Settings
from rankscope.launch.job import recording_environment

catalog.sources()
gc.freeze()
statuses = []
for folder, is_recorded, variables in json.load(open("scenes.json")):
    if child := os.fork():
        statuses.append(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        continue
    os.chdir(folder)
    for descriptor, name in ((1, "stdout"), (2, "stderr")):
        os.dup2(stream := os.open(name, os.O_WRONLY | os.O_CREAT), descriptor)
        os.close(stream)
    script = os.path.abspath("job.py")
    sys.argv, sys.orig_argv, sys.path[0] = [script], [sys.executable, script], os.getcwd()
    os.environ.update(RANK="0", WORLD_SIZE="1")
    if is_recorded:
        settings = Settings(os.path.abspath("dumps"), disable=("watcher",), dump_mib=2)
        os.environ.update(recording_environment(sys.orig_argv, settings, folder))
        os.environ.update(variables)
        sys.argv[0] = variables.get("SCRIPT", script)
        sys.path.insert(0, os.environ["PYTHONPATH"].split(os.pathsep)[0])
        sys.modules.pop("sitecustomize", None)
        import sitecustomize
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = script
    with open(script) as source:
        code = compile(source.read(), script, "exec")
    exec(code, vars(main))
    break
else:
    print(json.dumps(statuses))
"""


def play(folder, scripts, *, recorded=True, imports="", variables=None):
    """The `Job` of each script, by its name. `imports` runs once, before them all.

    `variables` are by name too, and change those of `rankscope run`.
    """
    places = {name: folder / str(number) for number, name in enumerate(scripts)}
    for name, place in places.items():
        place.mkdir(parents=True)
        write_script(place, scripts[name])
    plan = [
        (str(place), recorded, (variables or {}).get(name, {})) for name, place in places.items()
    ]
    (folder / "scenes.json").write_text(json.dumps(plan))
    stage = write_script(folder, textwrap.dedent(STAGE).format(imports=imports), "stage.py")
    played = finish([sys.executable, stage], stage)
    assert played.status == 0, played.stderr
    jobs = {}
    for (name, place), status in zip(places.items(), json.loads(played.stdout), strict=True):
        stdout, stderr = ((place / stream).read_text() for stream in ("stdout", "stderr"))
        jobs[name] = Job(status, stdout, stderr, place / "job.py", place / "dumps")
    return jobs
