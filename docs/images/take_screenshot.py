"""Runs the demo job, opens its dumps in the terminal UI, and saves docs/images/tui.svg.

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

PICTURE = Path(__file__).with_name("tui.svg")
SIZE = (108, 25)
FONTS = "ui-monospace, Menlo, Consolas, DejaVu Sans Mono"


async def photograph(dumps):
    app = RankscopeApp(PathSource([dumps]), export_here)
    async with app.run_test(size=SIZE) as pilot:
        for key in ("1", "enter", "d"):
            await pilot.press(key)
            await app.workers.wait_for_complete()
            await pilot.pause(0.5)
        if app.view_name != "collectives":
            sys.exit(f"{dumps} holds no mismatch")
        return app.export_screenshot(title="rankscope tui dumps", simplify=True)


def with_local_fonts(svg):
    """Rich links to a font on the web, which a browser does not fetch for an image."""
    svg = re.sub(r"\s*@font-face \{.*?\}", "", svg, flags=re.DOTALL).replace("Fira Code", FONTS)
    return re.sub(r"terminal-\d+", "terminal", svg)


def main(folder):
    if not sys.argv[1:]:
        subprocess.run([sys.executable, "-m", "rankscope", "demo", "-o", folder], check=True)
    for name in ("NO_COLOR", "COLORFGBG"):
        os.environ.pop(name, None)
    dumps = sys.argv[1] if sys.argv[1:] else f"{folder}/dumps"
    PICTURE.write_text(with_local_fonts(asyncio.run(photograph(dumps))), encoding="utf-8")
    print(f"Wrote {PICTURE}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(scratch)
