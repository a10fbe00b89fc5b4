"""Dashboards and alerts depend on these names, so gauges are only ever added."""

import re

from support.manual import table_rows
from support.samples import ROOT

from rankscope.watch.monitoring.metrics import write_metrics

GAUGES = "up step step_seconds waiting_seconds idle_seconds findings updated_timestamp_seconds"


def test_every_gauge_is_written_and_documented(tmp_path):
    write_metrics(str(tmp_path / "job.prom"), [], {})
    written = re.findall(r"# TYPE rankscope_(\w+) gauge", (tmp_path / "job.prom").read_text())
    rows = table_rows(ROOT / "docs/monitoring.md", "Gauge")
    documented = [re.match(r"`rankscope_(\w+)", row[0])[1] for row in rows]
    assert sorted(written) == sorted(documented) == sorted(GAUGES.split())
