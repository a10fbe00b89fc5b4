"""Small databases in the shape that `nsys export --type sqlite` writes."""

import contextlib
import sqlite3

ORIGIN = 1_779_782_330_176_752_435


def global_id(pid, tid=0):
    return 1 << 48 | pid << 24 | tid


def process_tables(pid, device, delay=0):
    """One step with a matmul and an all-reduce. Every process uses the same correlation ids."""
    thread, process = {"globalTid": global_id(pid, pid)}, {"globalPid": global_id(pid)}
    on_gpu = {**process, "deviceId": device, "streamId": 7 + device}
    nvtx = {**thread, "eventType": 59, "textId": None}
    return {
        "NVTX_EVENTS": [
            {**nvtx, "start": 900, "end": 90_000, "text": "ProfilerStep#4"},
            {**nvtx, "start": 1000, "end": 2000, "text": "aten::mm, seq = 12, op_id = 77"},
            {**nvtx, "start": 3000, "end": 4000, "text": "nccl:all_reduce, op_id = 78"},
            {**nvtx, "start": 5000, "end": None, "text": None, "textId": 4},
            {**nvtx, "start": 6000, "end": None, "text": "a mark", "eventType": 34},
        ],
        "CUPTI_ACTIVITY_KIND_RUNTIME": [
            {**thread, "start": 1100 + device, "end": 1200, "correlationId": 5, "nameId": 1},
            {**thread, "start": 3100, "end": 3200, "correlationId": 6, "nameId": 1},
        ],
        "CUPTI_ACTIVITY_KIND_KERNEL": [
            {**on_gpu, "start": 1500, "end": 2501, "correlationId": 5, "demangledName": 2},
            {
                **on_gpu,
                "start": 3500 + delay,
                "end": 80_000,
                "correlationId": 6,
                "demangledName": 3,
            },
        ],
        "CUPTI_ACTIVITY_KIND_MEMCPY": [
            {**on_gpu, "start": 81_000, "end": 82_000, "bytes": 64, "copyKind": 2}
        ],
    }


def write_export(path, *table_sets, origin=ORIGIN):
    strings = ["", "cudaLaunchKernel_v7000", "gemm", "ncclDevKernel_AllReduce_Sum_f32", "epoch"]
    common = {
        "StringIds": [{"id": number, "value": text} for number, text in enumerate(strings)],
        "TARGET_INFO_SESSION_START_TIME": [{"utcEpochNs": origin}],
    }
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("PRAGMA page_size = 512")
        for tables in (common, *table_sets):
            for table, rows in tables.items():
                columns = ", ".join(f"[{column}]" for column in rows[0])
                database.execute(f"CREATE TABLE IF NOT EXISTS {table} ({columns})")
                values = ", ".join(f":{column}" for column in rows[0])
                database.executemany(f"INSERT INTO {table} ({columns}) VALUES ({values})", rows)
    return path
