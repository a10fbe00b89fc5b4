"""What the tests of real jobs with faults share."""

import re

HANG = ("--hang-after", "2", "--abort-on-hang")


def check(job, kind, culprits, step=None, line="# culprit", severity="error"):
    (finding,) = job.findings(severity)
    assert (finding.kind, finding.culprits) == (kind, culprits), job.stderr
    assert step is None or finding.step == step
    assert line is None or finding.locations[0].frame[:2] == (str(job.script), job.line(line))
    # A mismatch is printed once it is certain, which can be before the last peer has made its call.
    # And a rank is "busy" until its own heartbeat has seen it stand still for two seconds.
    headline = re.split(", while| where | wait for ", finding.summary[1:])[0]
    assert headline.replace("is busy", "is stuck") in job.stderr.replace("is busy", "is stuck")
    return finding
