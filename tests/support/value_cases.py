"""Records many small jobs after one `import torch`: each is a function `case(rank)` of a file.

Its decorator, `@ranks(n)`, says on how many forked gloo ranks it runs, and `# <- case` marks the
line that a finding must name. What it returns is kept as JSON.
"""

import gc
import json
import os
import runpy
import sys
from pathlib import Path

import rankscope
from support.jobs import finish, write_script

JOBS = Path(__file__).parents[1] / "sanitizer" / "jobs"


def ranks(count, *, sanitize=None):
    def mark(case):
        case.ranks, case.sanitize = count, sanitize
        return case

    return mark


class Cases:
    def __init__(self, folder, name, sanitize):
        self.folder, self.file = folder, JOBS / name
        script = write_script(folder, "from support.value_cases import main\nmain()")
        search = {"PYTHONPATH": str(Path(__file__).parents[1])}
        self.job = finish([sys.executable, script, self.file, sanitize], script, search)
        assert self.job.status == 0, self.job.stderr

    def findings(self, case, *kinds):
        """Errors and warnings, unless kinds are named."""
        failure = self.folder / case / "failure"
        assert not failure.exists(), failure.read_text()
        found = rankscope.analyze(rankscope.load(self.folder / case / "dumps"))
        broken = [one.summary for one in found if "source" in one.summary and one.kind == "gap"]
        assert not broken
        found = [one for one in found if one.kind != "straggler"]  # a busy machine makes those
        return [one for one in found if (one.kind in kinds if kinds else one.severity != "info")]

    def result(self, case, rank=0):
        assert not self.findings(case, "crash")
        return json.loads((self.folder / case / f"result{rank}").read_text())

    def line(self, marker):
        lines = self.file.read_text().splitlines()
        marked = (text.partition("# <- ")[2].split() for text in lines)
        return next(number for number, markers in enumerate(marked, 1) if marker in markers)


def main():
    import torch._dynamo  # noqa: F401  (once, and not in each rank)
    import torch.multiprocessing as mp

    os.environ["RANKSCOPE_DISABLE"] = "watcher"  # one more process for each case
    gc.freeze()  # or each rank would copy the whole heap at its first collection
    wanted = os.environ.get("CASES", "").split()  # to debug a few
    for name, case in runpy.run_path(sys.argv[1]).items():
        if hasattr(case, "sanitize") and (not wanted or name in wanted):
            folder = Path(name).resolve()
            folder.mkdir()
            try:
                mp.start_processes(_run_rank, (case, folder), case.ranks, start_method="fork")
            except Exception as error:
                (folder / "failure").write_text(str(error))


def _run_rank(rank, case, folder):
    import torch
    import torch.distributed as dist

    os.environ.update(RANK=str(rank), WORLD_SIZE=str(case.ranks))
    sanitize = sys.argv[2].split(",") if case.sanitize is None else case.sanitize
    with rankscope.profile(folder / "dumps", sanitize=sanitize, detail="off"):
        dist.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=case.ranks)
        torch.manual_seed(0)
        (folder / f"result{rank}").write_text(json.dumps(case(rank)))
        dist.barrier()
        dist.destroy_process_group()
