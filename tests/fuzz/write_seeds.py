"""Writes the inputs from which a coverage-guided target starts: write_seeds.py TARGET FOLDER"""

import pickle
import sys
from pathlib import Path

from support import job_logs, kineto_traces, trace_damage
from support.torch_dumps import as_json, dump, entry, stalled_job

BETWEEN_FILES = b"\n--next--\n"


def dump_pairs():
    batch = [entry(name, 1, p2p_seq_id=1) for name in ("send 0->1", "recv 0<-1", "coalesced")]
    mixed = dump([entry("gloo:scatter", 1, group="2", pg_id=1), *batch], {"0": [0, 1], "2": [1, 0]})
    return [*stalled_job(2, 1).values()], [mixed, mixed], [mixed, dump([], {"2": [0, 1]})]


def torch_dumps():
    for pair in dump_pairs():
        yield BETWEEN_FILES.join(pickle.dumps(content, 2) for content in pair)
        yield BETWEEN_FILES.join(as_json(content).encode() for content in pair)


def pickle_parser():
    return [pickle.dumps(pair[0], protocol) for pair in dump_pairs() for protocol in (2, 4, 5)]


def kineto_parser():
    events = trace_damage.seed_events()
    for first in range(0, len(events), 3):
        yield kineto_traces.trace_text(events[first : first + 4], rank=0).encode()


def logs():
    return [text.encode() for name, text in vars(job_logs).items() if name.isupper()]


SEEDS = {seeds.__name__: seeds for seeds in (torch_dumps, pickle_parser, kineto_parser, logs)}

if __name__ == "__main__":
    for number, seed in enumerate(SEEDS[sys.argv[1]]()):
        Path(sys.argv[2], f"seed{number}").write_bytes(seed)
