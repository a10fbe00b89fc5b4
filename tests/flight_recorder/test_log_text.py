"""However a log was prefixed, saved or damaged, it says the same."""

import gzip
import io
import json
import re
import sys
import textwrap

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import job_logs
from support.command_line import rankscope_cli
from support.effort import scaled
from support.job_logs import CRASH, STALL, prefixed, timeout, traceback
from support.jobs import record_script, run_script

import rankscope
from rankscope.core.errors import InputError

STEP = "step 12 loss 0.25\n"


@pytest.fixture
def load(tmp_path):
    def load(content, name="job.log"):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return rankscope.load(tmp_path / name)

    return load


def essence(run):
    return run.unplaced_endings, [
        (
            rank.number,
            rank.progress,
            [
                (seq, op, run.stacks[stack])
                for seq, op, stack in rank.collectives[["seq", "op", "stack"]].tolist()
            ],
            rank.ending.error_type,
            rank.ending.signal,
            rank.ending.stack,
            [quote.line for quote in (*rank.quotes, *rank.ending.quotes)],
        )
        for rank in run
    ]


PREFIXES = [
    "0: ",
    "[pod/trainer-0/main] 2024-06-03T10:41:08.940100000Z ",
    "job/0 ",
    "gpu-07: ",
    "trainer-1  | ",
    "[2024-02-27T18:04:33.712345Z] 1f2e3d4c || ",
    "Jul 13 21:22:34 ",
    "[80746] 12:00:41.120 ",
    "> ",
]


def records(text, wrap):
    return "".join(json.dumps(wrap(line)) + "\n" for line in text.splitlines(True)).encode()


FORMS = {
    "docker": lambda text: records(text, lambda line: {"log": line, "stream": "stderr"}),
    "collector": lambda text: records(
        text, lambda line: {"kubernetes": {"pod_name": "train-0"}, "message": line.rstrip()}
    ),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "bom": lambda text: text.encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16, big end first": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "colour": lambda text: re.sub(r"(Rank|Error|rank\d)", "\x1b[1;31m\\1\x1b[0m", text).encode(),
    "colour without ESC": lambda text: prefixed("[36m", text).replace("\n", "[0m\n").encode(),
    "no-break spaces": lambda text: text.replace(" ", "\xa0").encode(),
    "invalid bytes": lambda text: text.encode().replace(b"ra", b"r\xff\xfea"),
    "gzip": lambda text: gzip.compress(text.encode()),
    "gzip cut short": lambda text: gzip.compress(text.encode())[:-8],
    "no last newline": lambda text: text.rstrip().encode(),
    "progress bars": lambda text: re.sub(
        r"(?m)^(?=\[rank\d\]:\[|\[rank\d\]: Trace)", "\r 41%|██ | 9/22 [1.62s/it]", text
    ).encode(),
    **{prefix: lambda text, prefix=prefix: prefixed(prefix, text).encode() for prefix in PREFIXES},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("text", [STALL, CRASH], ids=["stall", "crash"])
def test_the_form_changes_nothing(load, text, form):
    assert essence(load(FORMS[form](text))) == essence(load(text))


@pytest.mark.parametrize("width", [80, 97, 132])
def test_wrapped_timeouts_are_joined(load, width):
    text = timeout(0, 44) + timeout(1, 44, "BROADCAST")
    wrapped = "".join(
        f"{part}\n" for line in text.splitlines() for part in re.findall(f".{{1,{width}}}", line)
    )
    by_words = "\n".join(textwrap.fill(line, width) for line in text.splitlines())
    for damaged in (wrapped, by_words, text.replace("\n", " ")):
        assert [row[:3] for row in essence(load(damaged))[1]] == [
            row[:3] for row in essence(load(text))[1]
        ]


def test_a_failure_deep_in_a_long_log_keeps_its_line_number(load, tmp_path):
    load("starting\n" * 90_000 + CRASH + "shutting down\n" * 3000)
    assert rankscope.load(tmp_path).ranks[1].ending.quotes[0].line == 90_007


@pytest.mark.parametrize(
    "piece",
    [
        timeout(0, 5),
        traceback("KeyError: 1"),
        job_logs.SEGFAULT,
        job_logs.ADDRESS_ERROR,
        job_logs.KERNEL_ERROR,
        job_logs.DEVICE_ASSERT,
        job_logs.py_spy(70, "--local-rank=0"),
        job_logs.torchrun_fails({0: -9}, summary=False),
        "srun: error: node3: task 2: Bus error\n",
        "Killed\n",
        "[node1:224  :0:224] Caught signal 11 (Segmentation fault: address not mapped)\n",
        "[node1:2997] Signal: Bus error (7)\n",
        "[ERROR] [launch.py:434:sigkill_handler] ['python', 'a.py'] exits with return code = -9\n",
        "SyntaxError: invalid syntax\n",
    ],
    ids=lambda piece: piece[:20],
)
def test_no_kind_of_failure_is_skipped_over(load, piece):
    for run in (load(STEP * 3000 + piece), load(piece)):
        assert (
            job_logs.follows_failure(run)
            or run.unplaced_endings
            or any(one.ending.quotes for one in run)
        )


@pytest.mark.parametrize("prefix", ["[1,mpirank:3,algo-1]<stderr>:", "[3]<stderr>:"])
def test_mpi_launchers_name_the_rank(load, prefix):
    assert load(prefixed(prefix, traceback("KeyError: 1"))).ranks[3].ending.error_type == "KeyError"


def test_a_traceback_is_read_under_a_prefix_that_nobody_knows(load):
    text = "".join(
        f"vit-large [stderr] +{number:03}ms {line}"
        for number, line in enumerate(traceback("KeyError: 1").splitlines(True))
    )
    (ending,) = load(text).unplaced_endings
    assert (ending.error_type, [frame.line for frame in ending.stack]) == ("KeyError", [41, 64])


def test_a_traceback_inside_a_warning_is_no_failure(load):
    warning = prefixed("W0101 10:00:00.1 12 convert_frame.py:1125] ", traceback("KeyError: 1"))
    assert not load(warning).unplaced_endings


@pytest.mark.parametrize(("counts", "failed"), [(range(10), False), ([7] * 10, True)])
def test_only_a_progress_bar_that_moves_shows_an_exception_was_caught(load, counts, failed):
    bars = "".join(f"\r {count}%|█ | {count}/100 [00:10<01:00, 1.2it/s]" for count in counts)
    assert bool(load(traceback("OSError: truncated") + bars).unplaced_endings) == failed


def test_a_launcher_whose_terminal_closed_says_so(load):
    run = load("api.py:704] Received Signals.SIGHUP death signal, shutting down workers\n")
    (finding,) = rankscope.analyze(run)
    assert finding.kind == "hint" and "nohup" in finding.advice


def test_a_record_may_hold_a_whole_traceback(load):
    ending = load(json.dumps({"msg": traceback("KeyError: 7", 1)})).ranks[1].ending
    assert (ending.error_type, len(ending.stack), ending.quotes[0].line) == ("KeyError", 2, 1)


def test_a_plain_traceback_after_many_records_of_metrics(load):
    text = '{"step": 1, "loss": 0.5}\n' * 14_000 + traceback("KeyError: 7", 1)
    assert load(text).ranks[1].ending.quotes[0].line == text.count("\n")


GROUPS = """
def load():
    raise KeyError("first")

def save():
    raise OSError("second")

def caught(work):
    try:
        work()
    except Exception as error:
        return error

def inner():
    raise ExceptionGroup("inner", [caught(load), caught(save)])

raise ExceptionGroup("tasks", [caught(FIRST), caught(save), caught(inner)])
"""


@pytest.mark.skipif(sys.version_info < (3, 11), reason="it has no ExceptionGroup")
@pytest.mark.parametrize("first", scaled(["inner"], ["load", "inner"]))
def test_of_an_exception_group_the_first_member_counts(load, tmp_path, first):
    source = GROUPS.replace("FIRST", first)
    job = record_script(tmp_path, source, env={"RANK": "0", "WORLD_SIZE": "1"})
    printed = run_script(tmp_path, source).stderr
    for run in (job.load(), load(prefixed("[rank0]: ", printed)), load(printed)):
        (finding,) = rankscope.analyze(run)
        assert finding.summary.endswith("raised KeyError: 'first'")
        assert finding.locations[0].line == job.line('"first"')


@pytest.mark.parametrize(
    "text",
    ["Rank 3 was slow.\n", '```json\n{"a": [' + "1, " * 30_000, '{"step": 1, "loss": 0.5}\n' * 9],
    ids=["prose", "json", "metrics"],
)
def test_other_text_does_not_pass_for_a_healthy_log(load, text):
    with pytest.raises(InputError, match="known format"):
        load(text)


def test_standard_input(monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(CRASH.encode())))
    assert rankscope.load("-").ranks[1].ending.quotes[0].file == "stdin"


def test_source_code_and_prose_beside_a_log_are_no_logs(load, tmp_path):
    (tmp_path / "train.py").write_text('print(f"step {step} loss {loss}")\nraise RuntimeError("x")')
    (tmp_path / "notes.md").write_text("Rank 3 had a Traceback yesterday.\n")
    load(CRASH)
    assert "2 files of no known format" in rankscope.load(tmp_path).gaps[0].text


def test_a_compressed_flood_is_refused(load):
    with pytest.raises(InputError, match="expands over 500 times"):
        load(gzip.compress(CRASH.encode()) + gzip.compress(b" " * (1 << 20)) * 70)


def test_text_from_a_log_never_controls_the_terminal(load, tmp_path):
    load("a.py:1: ResourceWarning: unclosed file <name='\x9b2J\x07[bold red]x'>\n")
    output = rankscope_cli("analyze", tmp_path).stdout
    assert "\\x9b2J\\x07[bold red]x" in output


PIECES = "".join(text for name, text in vars(job_logs).items() if name.isupper()) + job_logs.py_spy(
    7, "--rank 1", "wait (threading.py:3)"
)
DAMAGED_LINES = st.builds(
    lambda prefix, line, cut, end: prefix + line[:cut] + end,
    st.sampled_from(["", "", "[rank1]: ", "[default0]:", "(Actor pid=7) ", *PREFIXES]),
    st.sampled_from(PIECES.splitlines()),
    st.none() | st.integers(0, 200),
    st.sampled_from(["\n", "\n", "\n", "", "\r"]),
)


@given(st.lists(DAMAGED_LINES, max_size=40))
def test_any_mix_of_lines_gives_a_run_whose_quotes_exist(tmp_path_factory, pieces):
    path = tmp_path_factory.mktemp("log") / "job.log"
    path.write_bytes((STEP + "".join(pieces)).encode())
    run = rankscope.load(path)
    rankscope.analyze(run)
    for rank in run:
        for quote in (*rank.quotes, *rank.ending.quotes):
            assert 2 <= quote.line <= len(pieces) + 1


@given(st.permutations([rank for rank in range(3) for _ in range(7)]))
def test_tracebacks_are_told_apart_however_they_interleave(tmp_path_factory, turns):
    left = [traceback(f"ValueError: {rank}", rank).splitlines(True) for rank in range(3)]
    path = tmp_path_factory.mktemp("log") / "job.log"
    path.write_text("".join(left[rank].pop(0) for rank in turns))
    assert [(rank.ending.message, len(rank.ending.stack)) for rank in rankscope.load(path)] == [
        (str(rank), 2) for rank in range(3)
    ]
