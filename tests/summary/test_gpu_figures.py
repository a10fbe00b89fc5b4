from support.profiles import US, build_run, each_step

from rankscope.core.model import tables
from rankscope.core.model.run import Run
from rankscope.core.model.tables import HOST_DEVICE, DeviceKind, SpanKind, TimeFlag
from rankscope_profiler.summary.memory import memory_figures
from rankscope_profiler.summary.overview import summarize


def gpu_of(fill):
    return summarize(build_run(fill)).ranks[0].gpu


def stream_of(fill, number=7):
    return next(stream for stream in gpu_of(fill).streams if stream.stream == number)


def test_overlap_is_counted_once_and_only_real_work_counts():
    def fill(rank):
        rank.kernel("gemm", 10, 110, launched=0)
        rank.kernel("ncclKernel_AllReduce", 80, 200, stream=20)
        rank.kernel("Memcpy DtoD", 250, 300, kind=DeviceKind.COPY)
        rank.kernel("Stream Sync", 0, 900, kind=DeviceKind.SYNC)
        rank.kernel("repaired", 400, 500, flags=TimeFlag.BEFORE_LAUNCH)

    gpu = gpu_of(fill)
    assert (gpu.kernels, gpu.kernels_with_launch) == (2, 1)
    times = (gpu.kernel_ns, gpu.span_ns, gpu.busy_ns, gpu.overlap_ns, gpu.exposed_comm_ns)
    assert [time / US for time in times] == [220, 290, 240, 30, 90]


def test_each_gap_has_its_cause():
    def fill(rank):
        rank.kernel("a", 10, 100, launched=0)
        rank.kernel("queued", 103, 200, launched=4)
        rank.host("enumerate(DataLoader)", 250, 450, SpanKind.DATA_LOADER)
        rank.kernel("late", 507, 600, launched=498)
        rank.kernel("other", 520, 900, launched=505, stream=20)
        rank.kernel("dependent", 901, 1000, launched=510)
        rank.kernel("unexplained", 1500, 1600, launched=520)

    idle = {name: time / US for name, time in vars(stream_of(fill).idle).items()}
    assert idle == {
        "data_ns": 200,
        "host_ns": 100,
        "other_stream_ns": 301,
        "launch_ns": 10,
        "unknown_ns": 500,
    }


def test_the_steps_between_samples_are_not_idle_time():
    def fill(rank, start, step):
        if step != 2:
            rank.kernel("gemm", start + 10, start + 1000, launched=start)

    fill_steps = each_step(fill, [1000] * 3, lambda step: step != 2)
    assert gpu_of(fill_steps).unrecorded_ns == 1000 * US
    assert not any(vars(stream_of(fill_steps).idle).values())


def test_a_graph_is_one_launch_and_earlier_work_is_in_the_queue():
    def fill(rank):
        rank.kernel("queued before the recording", 100, 110)
        graph = rank.launch(10, "cudaGraphLaunch")
        for start in range(112, 1000, 10):
            rank.kernel("node", start, start + 10, correlation=graph, graph=1)
        rank.kernel("after", 1022, 1030, launched=20)

    stream = stream_of(fill)
    assert stream.queue_depth_max == 2
    assert stream.launch_delay_median_ns == (100 + 1000) * US // 2
    assert gpu_of(fill).kernels_in_graphs == 89


def memory_of(*samples):
    rows = tables.MEMORY.rows(len(samples))
    rows["device"], rows["allocated"], rows["reserved"] = zip(*samples, strict=True)
    rank = Run().rank(0)
    rank.provide(tables.MEMORY.name, rows)
    return tuple(vars(memory_figures(rank)).values())[:4]


def test_memory_is_that_of_the_accelerators_at_the_end():
    host = (HOST_DEVICE, 7, -1)
    assert memory_of((0, 90, 100), (1, 5, 20), (0, 30, 100), host) == (35, 120, 95, False)
    assert memory_of((HOST_DEVICE, 9, -1), host) == (7, None, 9, True)


def test_a_sampled_step_without_traced_kernels_is_no_idle_time():
    def fill(rank, start, step):
        rank.host("aten::mm", start, start + 20)
        if step in (1, 5):
            rank.kernel("gemm", start + 10, start + 1000, launched=start + 5)

    summary = summarize(build_run(each_step(fill, [1000] * 8))).ranks[0]
    assert (summary.steps.sampled, summary.gpu.unrecorded_ns) == (2, 3000 * US)
