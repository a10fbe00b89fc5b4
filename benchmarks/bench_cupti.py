"""What decoding CUPTI's records into the ring costs. It needs no GPU, and says nothing of one."""

import statistics
import sys
import tempfile
from pathlib import Path

from measuring import paired_ratio, pin_to_one_core, printed_columns, report, report_ratio

HERE = Path(__file__).resolve().parent


def main() -> None:
    sys.path.insert(0, str(HERE.parent / "tests"))
    from support.gpu_standins import SHIPPED, build, cuda_flags

    sources = [HERE / "cupti_decoding.cpp", *SHIPPED]
    program = build("plain/cupti_decoding", sources, "-O3", *cuda_flags(13))
    pin_to_one_core()
    with tempfile.TemporaryDirectory() as folder:
        ours, bare = printed_columns([program, f"{folder}/dump"])
    each = f"{statistics.median(ours):.1f} / {statistics.median(bare):.1f}"
    report("ns per CUPTI record: decoded / copied and written", each)
    report_ratio("decoding against a bare copy and one ring write", paired_ratio(ours, bare), 3)


if __name__ == "__main__":
    main()
