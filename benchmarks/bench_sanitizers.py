"""What the sanitizers add to a 40 ms training step."""

import contextlib
import os
import tempfile
import warnings
from collections.abc import Callable

import torch
import torch.distributed as dist
from measuring import interleave, paired_ratio, pin_to_one_core, report, report_ratio, step_seconds
from torch.testing._internal.distributed.fake_pg import FakeStore
from torch.utils._python_dispatch import TorchDispatchMode
from workloads import transformer_step

import rankscope

ROUNDS = 150


class PassThrough(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def main() -> None:
    os.environ["RANKSCOPE_DISABLE"] = "watcher"  # each round would start one
    pin_to_one_core()
    warnings.filterwarnings("ignore", "Anomaly Detection")
    # A rank that has no peer takes no checksums, and a real peer would need the other core.
    dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
    train, statistics = transformer_step(0.040), torch.zeros(16)

    def step() -> None:
        work = dist.all_reduce(statistics, async_op=True)  # in flight for the whole step
        train()
        work.wait()

    with tempfile.TemporaryDirectory() as folder:

        def measure(
            *sanitize: str, peer: Callable = contextlib.nullcontext, detail: str = "off"
        ) -> Callable[[], float]:
            # A dump has room for the values only if they are asked for when it is made.
            dumps = os.path.join(folder, "-".join(("with", *sanitize)))

            def seconds() -> float:
                with rankscope.profile(dumps, sanitize=sanitize, detail=detail), peer():
                    step()
                    return step_seconds(step, 2)

            return seconds

        times = interleave(
            ROUNDS,
            plain=measure(),
            control=measure(),
            nan=measure("nan"),
            drift=measure("drift"),
            race=measure("race"),
            resources=measure("resources"),
            training=measure("training"),
            hashes=measure("hashes", detail="always"),
            anomaly=measure(peer=torch.autograd.detect_anomaly),
            mode=measure(peer=PassThrough),
        )
        runs = [rankscope.load(dumps) for dumps in os.scandir(folder)]
        broken = [gap.text for run in runs for gap in run.gaps]
        assert not broken, broken

    report("a recorded step", f"{sorted(times['plain'])[ROUNDS // 2] * 1e3:.1f} ms")
    for what, top, bottom, most in (
        ("the noise: a recorded step / another", "control", "plain", None),
        ("drift / a recorded step", "drift", "plain", 1.05),
        ("resources / a recorded step", "resources", "plain", 1.05),
        ("training / a recorded step", "training", "plain", 1.03),
        ("hashes, with every step detailed / a recorded step", "hashes", "plain", 1.25),
        ("nan / a recorded step", "nan", "plain", None),
        ("nan / detect_anomaly", "nan", "anomaly", 1.0),
        ("race / a recorded step", "race", "plain", None),
        ("race / a pass-through TorchDispatchMode", "race", "mode", 1.5),
    ):
        report_ratio(what, paired_ratio(times[top], times[bottom]), most)


if __name__ == "__main__":
    main()
