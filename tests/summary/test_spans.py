"""The user's spans, and the trees and tables that split operators' time."""

import io

from support.accelerator import record_on_device
from support.profiles import US, build_run, each_step

import rankscope
from rankscope.core.model.tables import SpanKind
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.module_tree import equal_layers, module_tree
from rankscope_profiler.summary.overview import summarize
from rankscope_profiler.summary.text.summary import print_summary

ON_DEVICE = """
import rankscope

def main(rank, world):
    join(rank, world)
    model = torch.nn.Linear(4, 4).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(8):
        with rankscope.span("outer"):
            loss = model(torch.ones(4, device=device)).sum()
            kernel(0.02)
            with torch.profiler.record_function("inner"):
                kernel(0.04)
        loss.backward()
        dist.all_reduce(model.weight.grad)
        loss.item()  # sync
        time.sleep(0.03)
        optimizer.step()
"""


def test_spans_are_nested_with_their_host_and_device_time():
    def fill(rank, start, step):
        rank.host("request", start, start + 900, SpanKind.USER)
        rank.host("encode", start + 100, start + 300, SpanKind.USER)
        rank.host("decode", start + 300, start + 800, SpanKind.USER)
        rank.host("encode", start + 400, start + 450, SpanKind.USER)
        rank.host(f"batch {step}", start, start + 10, SpanKind.USER, thread=8)
        if step % 2:
            rank.kernel("gemm", start + 850, start + 950, launched=start + 150)

    spans = summarize(build_run(each_step(fill, [1000] * 70, lambda step: step % 2))).ranks[0].spans
    assert [(span.depth, span.name, span.step_ns / US, span.gpu_step_ns) for span in spans] == [
        (0, "request", 900, 100 * US),
        (1, "decode", 500, None),
        (2, "encode", 50, None),
        (1, "encode", 200, 100 * US),
        (0, "batch #", 10, None),
    ]
    assert (spans[0].count, spans[0].self_ns) == (70, 70 * 200 * US)


def test_without_kernels_spans_get_their_device_time_from_marks(tmp_path):
    job = record_on_device(tmp_path, ON_DEVICE, ranks=1)
    assert job.status == 0, job.stderr
    spans = {span["name"]: span for span in rankscope.summary(job.load())["ranks"][0]["spans"]}
    assert spans["inner"]["depth"] == 1
    assert spans["inner"]["gpu_step_ns"] >= 39e6
    assert spans["outer"]["gpu_step_ns"] >= spans["inner"]["gpu_step_ns"] + 19e6


def layered(rank, start, step):
    shapes = rank.run.strings.intern
    for layer in range(3):
        at, module = start + 300 * layer, f"Net.layers.{layer}.mlp"
        size = shapes(f"float32[{512 if layer else 8}, 64] float32[64, 64]")
        rank.host("aten::linear", at, at + 200, lines=(5,), module=module)
        rank.host("aten::mm", at, at + 50 + 50 * layer, lines=(5,), module=module, shapes=size)


def test_an_operator_splits_by_shape():
    shapes = summarize(build_run(each_step(layered, [1000] * 3))).ranks[0].shapes
    assert [(cost.name, cost.step_count, cost.step_ns / US) for cost in shapes] == [
        ("aten::mm float32[512, 64] float32[64, 64]", 2, 250),
        ("aten::mm float32[8, 64] float32[64, 64]", 1, 50),
    ]


def test_the_module_tree_groups_equal_layers():
    run = build_run(each_step(layered, [1000] * 3))
    rows = module_tree(Activity(run, run.ranks[0]))
    assert [(row.name, row.layers, row.calls, row.host_ns / US) for row in rows] == [
        ("Net", 1, 3, 600),
        ("layers", 1, 3, 600),
        ("*", 3, 3, 600),
        ("mlp", 3, 3, 600),
        ("aten::linear", 1, 3, 600),
        ("train.py:5 in main", 1, 3, 600),
    ]
    unlike = ["Net.0", "Net.1", "Net.2.conv", "Net.3.norm"]
    assert all(equal_layers(unlike)[path] == path for path in unlike)


def test_every_line_fits_a_narrow_terminal(monkeypatch):
    def fill(rank, start, step):
        layered(rank, start, step)
        rank.host("request " * 20 + "end", start, start + 900, SpanKind.USER)
        rank.host("enumerate(DataLoader)", start + 1000, start + 9000, SpanKind.DATA_LOADER)

    monkeypatch.setenv("COLUMNS", "60")
    text = io.StringIO()
    print_summary(summarize(build_run(each_step(fill, [9000] * 5))), text, None, 6)
    assert max(map(len, text.getvalue().splitlines())) == 60
    assert "request end\n" in text.getvalue()
    assert "aten::mm float32[512,64] [64,64]" in text.getvalue()
