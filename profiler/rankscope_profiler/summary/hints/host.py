"""Time lost on the host: to the input pipeline, the garbage collector and the compiler."""

import re
from collections import Counter

import numpy as np

from rankscope.core.model.columns import lengths, median, named
from rankscope.core.model.frames import Frame, Stack, line_of, user_frame
from rankscope.core.model.tables import Rows, SpanKind
from rankscope.core.text import counted, duration
from rankscope.core.timing.intervals import NEVER, Intervals
from rankscope_profiler.notes import Recompile
from rankscope_profiler.summary.activity import Activity
from rankscope_profiler.summary.hints.loss import Loss, Window, all_steps, costliest_stack
from rankscope_profiler.summary.loader_workers import busy_worker_stacks
from rankscope_profiler.summary.samples import training_samples

_WORTH_FOR_INPUT = 0.1
_WORTH_FOR_PAUSES = 0.05
_FEWEST_PAUSES = 3
_FEWEST_SAMPLES = 4
_SHARE_OF_LOADING = 0.25
_GUARD_PLACE = re.compile(r"[^/\s]+:\d+ in \S+")
_COMPILE_ID = re.compile(r"^\d+/\d+(_\d+)?: ")
_FEWEST_RECOMPILES = 2  # torch.compile recompiles once to make a changing shape dynamic


def starved_input(activity: Activity) -> Loss | None:
    window = all_steps(activity)
    waits = window.holds(activity.spans(SpanKind.DATA_LOADER))
    if len(waits) and waits["start"][0] == activity.data_loading.starts[0] and len(waits) > 1:
        waits = waits[1:]  # the first batch includes the start of the workers
    if not (saving := window.saving(_exposed(activity, waits, window), _WORTH_FOR_INPUT)):
        return None
    times = lengths(waits)
    longest = waits[times.argmax()]
    is_in_process = "SingleProcess" in activity.run.strings[longest["name"]]
    advice = (
        "Raise num_workers and prefetch_factor, set persistent_workers=True, or make samples "
        "cheaper to load."
    )
    if is_in_process:
        advice = "The DataLoader loads in the training process. Give it num_workers > 0."
    evidence = [
        f"A batch takes {duration(median(times))} to arrive (median of {len(waits):,}; "
        f"the longest took {duration(times.max())})."
    ]
    stack = costliest_stack(activity.run, waits["stack"], times)
    slowest = _slowest_function(_loading_stacks(activity, waits, is_in_process), user_frame(stack))
    if slowest:
        loop = f" The loop is at {frame}." if (frame := user_frame(stack)) else ""
        stack, share = slowest
        whose = "loading" if is_in_process else "the workers'"
        evidence.insert(0, f"This function takes {share:.0%} of {whose} time.{loop}")
    title = "Training waits for its DataLoader"
    return Loss("input", title, saving, tuple(evidence), advice, int(longest["start"]), stack)


def _loading_stacks(activity: Activity, waits: Rows, is_in_process: bool) -> Counter[Stack]:
    if is_in_process:
        counts = activity.once(training_samples).during(Intervals.of(waits)).by_stack()
        return Counter({activity.run.stacks[stack]: count for stack, count in counts.items()})
    return activity.once(busy_worker_stacks)


def _slowest_function(stacks: Counter[Stack], loop: Frame | None) -> tuple[Stack, float] | None:
    """Its commonest stack and its share of the samples, if one function stands out."""
    counts: Counter[Frame] = Counter()
    commonest: dict[Frame, Stack] = {}
    for stack, count in stacks.most_common():
        line = line_of(stack)
        if line and (line.user != loop or line.library):
            function = (line.library if line.user == loop and line.library else line.user)._replace(
                line=0
            )
            counts[function] += count
            commonest.setdefault(function, stack)
    for function, count in counts.most_common(1):
        if count >= max(_FEWEST_SAMPLES, _SHARE_OF_LOADING * stacks.total()):
            return commonest[function], count / stacks.total()
    return None


def garbage_collection(activity: Activity) -> Loss | None:
    window = all_steps(activity)
    pauses = window.holds(activity.spans(SpanKind.GARBAGE_COLLECTION))
    # Importing and compiling make garbage that training does not.
    pauses = pauses[~Intervals.of(activity.spans(SpanKind.COMPILE)).contains(pauses["start"])]
    if not window.steps or len(pauses) < _FEWEST_PAUSES:
        return None
    times = lengths(pauses)
    saving = window.saving(_exposed(activity, pauses, window), _WORTH_FOR_PAUSES)
    if not saving or 3 * times.max() > 2 * times.sum():  # one long pause is not a habit
        return None
    evidence = (
        f"Python collected garbage {window.rate(len(pauses))}, for up to {duration(times.max())}."
    )
    advice = (
        "Call gc.freeze() once the model is built, and avoid gc.collect() in the loop. With many "
        "ranks, use gc.disable() and collect on all of them at the same step."
    )
    start, stack = (
        int(pauses["start"][times.argmax()]),
        costliest_stack(activity.run, pauses["stack"], times),
    )
    return Loss(
        "gc", "Garbage collection pauses training", saving, (evidence,), advice, start, stack
    )


def recompiles(activity: Activity) -> Loss | None:
    run, window = activity.run, all_steps(activity)
    spans = activity.spans(SpanKind.COMPILE)
    again = window.holds(_repeated(activity, spans))
    if len(again) < _FEWEST_RECOMPILES:
        return None
    if not (saving := window.saving(_exposed(activity, again, window), _WORTH_FOR_PAUSES)):
        return None
    steps = list(dict.fromkeys(again["step"][again["step"] >= 0].tolist()))
    if len(steps) == 1:
        return None  # the pieces of one function with graph breaks, made dynamic together
    shown = ", ".join(map(str, steps[:6])) + (" and later" if len(steps) > 6 else "")
    name = Counter(run.strings[name] for name in again["name"].tolist()).most_common(1)[0][0]
    verb, _, function = name.partition(" ")
    evidence = (
        f"{counted(len(again), 'recompile')}{f', mostly of {function},' * (verb == 'recompile')} "
        f"took {duration(Intervals.of(again).total)}{f', at steps {shown}' if steps else ''}."
    )
    advice = "Pad or mark_dynamic shapes that change, and pass changing numbers as tensors."
    stack = costliest_stack(run, again["stack"], lengths(again))
    notes = activity.rank.notes_of(Recompile)
    during = Intervals.of(again).contains(np.array([note.time for note in notes], np.int64))
    notes = [note for note, is_counted in zip(notes, during.tolist(), strict=True) if is_counted]
    lines = [evidence]
    if notes:
        place = Counter(note.stack for note in notes).most_common(1)[0][0]
        guards = Counter(_short_guard(note.guard) for note in notes if note.stack == place)
        lines.insert(0, f"The guard that failed: {guards.most_common(1)[0][0]}")
        if user_frame(stack) and run.stacks[place] and run.stacks[place][0].is_user_code:
            lines.append(f"It is called at {user_frame(stack)}.")
        stack = (*run.stacks[place], *stack)
    else:
        advice = f"Run with TORCH_LOGS=recompiles to see which guard fails. {advice}"
    title = "torch.compile keeps recompiling"
    return Loss("recompiles", title, saving, tuple(lines), advice, int(again["start"][0]), stack)


def _short_guard(guard: str) -> str:
    """Dynamo writes `0/1: stage == 0  # the source  # path/train.py:55 in loss`."""
    condition, *comments = _COMPILE_ID.sub("", guard).split("  # ")
    place = _GUARD_PLACE.search(comments[-1]) if comments else None
    condition = condition.strip()
    return f"{condition}, from {place[0]}" if place else condition


def _repeated(activity: Activity, spans: Rows) -> Rows:
    """Dumps say which compiles are recompiles. In a trace, those after the first step's are."""
    says = named(activity.run, spans["name"], lambda name: name.startswith(("compile", "rec")))
    if says.any() or not len(spans):
        return spans[named(activity.run, spans["name"], lambda name: name.startswith("recompile"))]
    outermost = spans[np.isin(spans["start"], Intervals.of(spans).starts)]
    later: Rows = outermost[outermost["step"] > outermost["step"][0]]
    return later


def _exposed(activity: Activity, spans: Rows, window: Window) -> float:
    """A host that pauses costs nothing while the GPU still has work in its queue."""
    paused = Intervals.of(spans) & window.times
    seen = paused - activity.unrecorded if paused.total and len(activity.work) else NEVER
    if not seen.total:
        return paused.total * activity.exposed_share(paused)
    return paused.total * (seen - (activity.busy | activity.backlog)).total / seen.total
