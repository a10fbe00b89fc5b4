"""Records a small job, opens its Steps screen, and saves docs/images/tui.svg.

python docs/images/take_screenshot.py [DUMPS]
"""

import asyncio
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rankscope.commands.tui import export_here
from rankscope.tui_source import PathSource
from rankscope_tui.app import RankscopeApp

PICTURE = Path(__file__).resolve().with_name("tui.svg")
SIZE = (108, 30)
FONTS = "ui-monospace, Menlo, Consolas, DejaVu Sans Mono"
JOB = """
import time

import torch
import torch.distributed as dist


def read_shard(step):
    if dist.get_rank() == 1 and step == 73:
        time.sleep(0.6)
    time.sleep(0.04 if step < 130 else 0.07)
    return torch.randn(16, 32) + dist.get_rank()


dist.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(32, 4))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
for step in range(196):
    model(read_shard(step)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if step in (49, 149):
        with torch.no_grad():
            for _ in range(2):
                model.module(read_shard(0))
    if step == 99:
        torch.save(model.state_dict(), f"model{dist.get_rank()}.pt")
dist.destroy_process_group()
"""


async def photograph(dumps):
    os.chdir(Path(dumps).parent)
    app = RankscopeApp(PathSource([Path(dumps).name]), export_here)
    async with app.run_test(size=SIZE) as pilot:
        for key in ("1", "8"):
            await pilot.press(key)
            await app.workers.wait_for_complete()
            await pilot.pause(0.5)
        if not app.view.ready:
            sys.exit(f"{dumps} holds no steps")
        return app.export_screenshot(title="rankscope tui dumps", simplify=True)


def with_local_fonts(svg):
    """Rich links to a font on the web, which a browser does not fetch for an image."""
    svg = re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL).replace("Fira Code", FONTS)
    return re.sub(r"terminal-\d+", "terminal", svg)


def main(folder):
    if not sys.argv[1:]:
        Path(folder, "train.py").write_text(JOB)
        launch = [
            sys.executable,
            "-m",
            "torch.distributed.run",
            "--standalone",
            "--nproc-per-node=2",
        ]
        record = [sys.executable, "-m", "rankscope", "run", "--sanitize", "training", "-o", "dumps"]
        subprocess.run([*record, "--", *launch, "train.py"], cwd=folder, check=True)
    for name in ("NO_COLOR", "COLORFGBG"):
        os.environ.pop(name, None)
    dumps = sys.argv[1] if sys.argv[1:] else f"{folder}/dumps"
    PICTURE.write_text(with_local_fonts(asyncio.run(photograph(dumps))), encoding="utf-8")
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
