"""Each hint, on a job that has the fault and on its nearest healthy neighbours."""

import pytest
from support.profiles import US, build_run, each_step

import rankscope
from rankscope.core.model.frames import Frame
from rankscope.core.model.notes import RawNote
from rankscope.core.model.tables import DeviceKind, SpanKind
from rankscope_profiler.summary.overview import summarize

STEP = 10_000


def run_of(*fills):
    return build_run(*(each_step(fill, [STEP] * 10) for fill in fills))


def savings(*fills):
    return {hint.name: hint.saving_ns / US for hint in summarize(run_of(*fills)).hints}


def loading(wait, gpu_busy=False, steps=range(99)):
    def fill(rank, start, step):
        end = start + (wait if step in steps else 1)
        rank.host("enumerate(DataLoader)", start, end, SpanKind.DATA_LOADER, lines=(12,))
        if gpu_busy:
            rank.kernel("gemm", start, start + STEP)

    return fill


def test_a_starved_input_pipeline():
    assert savings(loading(4000)) == {"input": 3600}


@pytest.mark.parametrize(
    "fill", [loading(300), loading(4000, gpu_busy=True), loading(9900, steps=[1])]
)
def test_a_short_hidden_or_first_wait_for_data_is_no_hint(fill):
    assert savings(fill) == {}


@pytest.mark.parametrize(("first_kernel", "wanted"), [(4020, ["input"]), (8000, [])])
def test_a_wait_for_data_may_be_hidden_by_a_step_that_was_not_sampled(first_kernel, wanted):
    def fill(rank, start, step):
        loading(4000)(rank, start, step)
        if step % 3 == 0:
            rank.kernel("gemm", start + first_kernel, start + 9000, launched=start + 4010)

    run = build_run(each_step(fill, [STEP] * 10, lambda step: step % 3 == 0))
    assert [hint.name for hint in summarize(run).hints] == wanted


def test_a_hint_is_one_finding_for_all_the_ranks_that_it_hits():
    findings = rankscope.analyze(run_of(loading(4000), loading(100), loading(4000)))
    (hint,) = [one for one in findings if one.kind == "hint"]
    assert "on ranks 0,2: up to 3.60 ms per step (36%)" in hint.summary
    assert [(at.ranks, at.line) for at in hint.locations] == [((0, 2), 12)]
    assert (hint.severity, hint.culprits) == ("info", ())


def reading_back(refill):
    def fill(rank, start, step):
        for at in (start, start + 5000):
            rank.kernel("gemm", at + refill, at + 4980, launched=at + refill - 5)
            rank.host("aten::item", at + refill + 10, at + 5000, lines=(30,))
            copy = rank.launch(at + refill + 20, "cudaMemcpyAsync", takes=4975 - refill)
            rank.kernel("Memcpy DtoH", at + 4982, at + 4990, correlation=copy, kind=DeviceKind.COPY)

    return fill


def test_host_syncs_that_leave_the_gpu_idle():
    (hint,) = summarize(run_of(reading_back(1500))).hints
    assert (hint.name, hint.saving_ns / US) == ("syncs", pytest.approx(2870, abs=20))
    assert "2 times per step, mostly in aten::item" in hint.evidence[0]


def test_a_sync_that_costs_nothing_is_no_hint():
    def host_bound(rank, start, step):
        rank.kernel("gemm", start + 10, start + 100, launched=start)
        rank.host("cudaStreamSynchronize", start + 9000, start + 9010, SpanKind.RUNTIME)

    assert savings(reading_back(50)) == {}
    assert savings(host_bound) == {}


def launching(takes, graph=False):
    def fill(rank, start, step):
        launch = {"correlation": rank.launch(start, "cudaGraphLaunch"), "graph": 1} if graph else {}
        for at in range(start + 10, start + STEP, 50):
            rank.kernel("add", at, at + takes, **launch or {"launched": at - 5})

    return fill


def test_many_tiny_kernels():
    assert savings(launching(4)) == {"tiny_kernels": pytest.approx(9200, abs=20)}


def test_larger_kernels_and_those_of_a_graph_are_no_hint():
    assert savings(launching(45)) == {}
    assert savings(launching(4, graph=True)) == {}


def reducing(computes_until, starts, gpu=True, floats=1 << 20):
    def fill(rank, start, step):
        if gpu:
            rank.kernel("gemm", start + 10, start + computes_until, launched=start)
            rank.kernel("update", start + 9500, start + 9900, launched=start + 30)
        else:
            rank.host("aten::mm", start, start + computes_until)
        issued = start + 20 if gpu else start + starts
        rank.collective(start + starts, start + 9500, floats=floats, gpu=gpu, issued=issued)

    return fill


@pytest.mark.parametrize("gpu", [True, False])
def test_communication_that_nothing_overlaps(gpu):
    assert savings(*[reducing(6000, 6000, gpu)] * 2) == {"communication": 3500}


@pytest.mark.parametrize("gpu", [True, False])
def test_overlapped_communication_and_waiting_are_no_hint(gpu):
    assert savings(*[reducing(9300, 6000, gpu)] * 2) == {}
    assert set(savings(reducing(3000, 3000, gpu), reducing(9300, 9300, gpu))) <= {"worker"}


def test_small_collectives_on_the_cpu_are_no_hint():
    assert savings(*[reducing(6000, 6000, gpu=False, floats=100)] * 2) == {}


def pausing(name, kind, length, steps):
    def fill(rank, start, step):
        if step in steps:
            rank.host(name, start + 100, start + 100 + length, kind)

    return fill


def collecting(length, steps):
    return pausing("gc generation 2", SpanKind.GARBAGE_COLLECTION, length, steps)


def test_garbage_collection():
    assert savings(collecting(4000, [3, 6, 9])) == {"gc": 1200}


def test_short_collections_or_a_single_one_are_no_hint():
    assert savings(collecting(200, range(99))) == {}
    assert savings(collecting(9000, [4])) == {}


@pytest.mark.parametrize(
    ("name", "saving"), [("recompile forward", 2400), ("_compile.compile_inner", 1600)]
)
def test_recompiles(name, saving):
    assert savings(pausing(name, SpanKind.COMPILE, 8000, [3, 5, 8])) == {"recompiles": saving}


def test_first_compiles_and_one_recompile_are_no_hint():
    assert savings(pausing("compile forward", SpanKind.COMPILE, 8000, [2, 3, 4])) == {}
    assert savings(pausing("recompile forward", SpanKind.COMPILE, 8000, [2])) == {}


def test_a_recompile_gives_the_guard_that_failed():
    run = run_of(pausing("recompile forward", SpanKind.COMPILE, 8000, [3, 5, 8]))
    rank = run.ranks[0]
    guard = "0/1: stage == 0  # x / stage  # /job/loss.py:9 in forward"
    fields = {"guard": guard, "stack": run.stacks.intern((Frame("/job/loss.py", 7, "forward"),))}
    rank.notes = [RawNote("recompile", int(start) + 1, 3, fields) for start in rank.spans["start"]]
    (hint,) = summarize(run).hints
    assert hint.line == "loss.py:7 in forward"
    assert "The guard that failed: stage == 0, from loss.py:9 in forward" in hint.evidence


def reading_a_number(blocked, then_idle):
    def fill(rank, start, step):
        rank.host("aten::_local_scalar_dense", start + 100, start + 100 + blocked, lines=(30,))
        rank.host("aten::mm", start + 100 + blocked + then_idle, start + STEP, module="Net")

    return fill


def test_a_sync_is_found_without_kernels_if_the_device_then_stands_idle():
    assert savings(reading_a_number(5000, 2000)) == {"syncs": 2000}
    assert savings(reading_a_number(5000, 50)) == {}
    assert savings(reading_a_number(2, 5000)) == {}


def reducing_numbers(count, floats=1):
    def fill(rank, start, step):
        for at in range(start + 5, start + 200 * count, 200):
            rank.collective(at, at + 145, floats=floats, stack=rank.stack(48), step=step)

    return fill


def test_many_small_collectives_from_one_line():
    assert savings(*[reducing_numbers(21)] * 2) == {"small_collectives": 3000}
    assert savings(*[reducing_numbers(4)] * 2) == {}
    assert savings(*[reducing_numbers(21, floats=50_000)] * 2) == {}
