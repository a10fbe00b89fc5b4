import re
import sys
from pathlib import Path

import pytest
from support.jobs import finish


@pytest.mark.full
def test_a_short_soak_does_no_harm(tmp_path):
    soak = Path(__file__).with_name("soak.py")
    job = finish([sys.executable, soak, "--minutes=0", "--entries=100"], tmp_path / "soak")
    assert job.status == 0, job.stdout + job.stderr
    counts = re.findall(r" (\d+) of \1 losses are bit-identical", job.stdout)
    assert len(counts) == 2 and int(counts[0]) >= 100
