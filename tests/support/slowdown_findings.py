"""What the analysis says about the speed of a run."""

import rankscope


def stragglers(run):
    return [finding for finding in rankscope.analyze(run) if finding.kind == "straggler"]


def blamed(run):
    return [finding.culprits for finding in stragglers(run)]


def pauses(run):
    return [finding for finding in rankscope.analyze(run) if finding.kind == "pause"]
