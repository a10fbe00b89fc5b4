"""Small Flight Recorder dumps, in the shapes that torch writes."""

import json
import pickle

START_NS = 1_790_000_000 * 10**9
FRAMES = [
    {"name": "all_reduce", "filename": "/venv/site-packages/torch/distributed/c10d.py", "line": 9},
    {"name": "step", "filename": "/srv/train.py", "line": 41},
]


def entry(name, seq, *, group="0", pg_id=0, state="completed", sizes=(8,), **changes):
    return {
        "frames": FRAMES,
        "pg_id": pg_id,
        "process_group": (group, "default_pg" if group == "0" else "undefined"),
        "thread_name": "python3",
        "thread_id": "140483848739712",
        "collective_seq_id": seq,
        "p2p_seq_id": 0,
        "profiling_name": name if ":" in name else f"nccl:{name}",
        "input_sizes": [list(sizes)],
        "input_dtypes": ["Float"],
        "output_sizes": [list(sizes)],
        "output_dtypes": ["Float"],
        "state": state,
        "time_discovered_started_ns": None,
        "retired": state == "completed",
        "timeout_ms": 600_000,
        "is_p2p": changes.get("p2p_seq_id", 0) > 0,
        **changes,
    }


def dump(entries, groups=None, status=None, *, first_id=0, start=START_NS):
    """`groups` maps names to members, and `status` pg_ids to the last enqueued and completed."""
    entries = [
        {"record_id": number, "time_created_ns": start + number * 10**6, **one}
        for number, one in enumerate(entries, first_id)
    ]
    if status is None:
        status = {}
        for one in entries:
            seq, (_, completed) = one["collective_seq_id"], status.get(one["pg_id"], (0, -1))
            status[one["pg_id"]] = seq, seq if one["retired"] else completed
    return {
        "version": "2.10",
        "pg_config": {
            name: {"name": name, "desc": "", "ranks": str(list(members))}
            for name, members in (groups or {}).items()
        },
        "pg_status": {
            str(pg_id): {
                "last_enqueued_collective": enqueued,
                "last_started_collective": -1,
                "last_completed_collective": completed,
            }
            for pg_id, (enqueued, completed) in status.items()
        },
        "entries": entries,
    }


def stalled_job(world=4, culprit=2, **options):
    """Each rank's dump, where one rank never issued the sixth all_reduce."""
    done = [entry("all_reduce", seq) for seq in range(1, 6)]
    waiting = [*done, entry("all_reduce", 6, state="scheduled")]
    return {
        rank: dump(done if rank == culprit else waiting, {"0": range(world)}, **options)
        for rank in range(world)
    }


def as_json(content):
    """torch sorts the keys, drops the frames, and writes the status as strings."""
    entries = [{k: v for k, v in one.items() if k != "frames"} for one in content["entries"]]
    status = {
        pg_id: {key: str(number) for key, number in numbers.items()}
        for pg_id, numbers in content["pg_status"].items()
    }
    return json.dumps({**content, "entries": entries, "pg_status": status}, sort_keys=True)


def save(folder, dumps, name="rank_{}".format):
    for rank, content in dumps.items():
        path = folder / name(rank)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(pickle.dumps(content, 2))
    return folder
