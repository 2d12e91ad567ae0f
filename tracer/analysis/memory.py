"""Memory from the lifetimes of storages. Each is freed when the model's own Python and autograd let go of it."""

from collections import Counter
from itertools import accumulate

from tracer.analysis.ledger import Holding, Memory, Moment, layer_of_modules
from tracer.analysis.step import PricedStep
from tracer.capture.records import BACKWARD, FORWARD, INLINED, INPUT, RECOMPUTE, SETUP, WEIGHT, Storage

_MOMENTS = 400


def measure_memory(step: PricedStep) -> Memory:
    run = step.run
    start, end = (run.ops[0].index, run.ops[-1].index + 1) if run.ops else (0, 1)
    layer_of = layer_of_modules(run.modules, run.layers)
    lives = []  # (born, freed, holding), with times counted from the start of the step
    for storage in run.storages:
        op = None if storage.leaf else storage.op
        is_scratch = op is not None and op.index >= start and op.site.phase in (SETUP, INLINED)
        if storage.nbytes and not (is_scratch and storage not in run.optimizer_state):
            born = 0 if op is None or op.site.phase == SETUP else op.index - start
            freed = end - start if storage.freed is None else min(storage.freed, end) - start
            parameter = run.weights.get(storage)
            module = parameter.module if parameter else op.site.module if op else ""
            nbytes = run.parameters[storage].stored_bytes if storage in run.parameters else storage.nbytes
            holding = Holding(_category(step, storage), layer_of[module], nbytes)
            times = [born, *(min(time, end) - start for time in run.released.get(storage, ())), max(freed, born + 1)]
            lives += [
                (max(first, 0), max(last, 0), holding) for first, last in zip(times[::2], times[1::2], strict=False)
            ]

    in_use = _curve(lives, end - start)
    peak_time = max(range(len(in_use)), key=in_use.__getitem__)
    transient = [life for life in lives if life[2].category == "activations"]
    first_backward = next((op.index - start for op in run.ops if op.site.phase in (BACKWARD, RECOMPUTE)), None)
    if first_backward is None:
        curve = _curve(transient, end - start)
        first_backward = max(range(len(curve)), key=curve.__getitem__)
    by_layer: Counter[str] = Counter()
    for holding in _alive(transient, first_backward):
        by_layer[holding.layer] += holding.nbytes
    at_peak: Counter[tuple[str, str]] = Counter()
    for category, layer, nbytes in _alive(lives, peak_time):
        at_peak[category, layer] += nbytes
    stored = {parameter: parameter.stored_bytes for parameter in run.parameters.values()}
    if run.keeps_gathered:
        stored |= {parameter: storage.nbytes for storage, parameter in run.gathered.items()}
    return Memory(
        weights=sum(stored.values()) + sum(storage.nbytes for storage in step.buffer_weights),
        gradients=sum(storage.nbytes for storage in run.gradients),
        optimizer=sum(storage.nbytes for storage in run.optimizer_state),
        activations=by_layer.total(),
        kv_cache=sum(step.cache.after.values()),
        peak=in_use[peak_time],
        activations_by_layer=dict(by_layer),
        at_peak=[Holding(*key, nbytes) for key, nbytes in at_peak.most_common()],
        timeline=_timeline(step, in_use, start),
    )


def _category(step: PricedStep, storage: Storage) -> str:
    run = step.run
    if storage in run.weights or storage in step.buffer_weights:
        return "weights"
    if storage in run.gradients:
        return "gradients"
    if storage in run.optimizer_state:
        return "optimizer"
    if storage in step.cache:
        return "kv_cache"
    if run.gathered and storage.origin & (WEIGHT | INPUT) == WEIGHT:  # on its way between devices
        return "temporaries"
    if storage.leaf:
        return "buffers" if storage.leaf.role == "buffer" else "activations"
    return (
        "activations" if storage.op is None or storage.op.site.phase in (FORWARD, RECOMPUTE, SETUP) else "temporaries"
    )


def _curve(lives: list[tuple[int, int, Holding]], duration: int) -> list[int]:
    """The bytes in use while each operator runs."""
    changes = [0] * (duration + 1)
    for born, freed, holding in lives:
        changes[born] += holding.nbytes
        changes[freed] -= holding.nbytes
    return list(accumulate(changes[:-1]))


def _alive(lives: list[tuple[int, int, Holding]], time: int) -> list[Holding]:
    return [holding for born, freed, holding in lives if born <= time < freed]


def _timeline(step: PricedStep, in_use: list[int], start: int) -> list[Moment]:
    """The highest point of each stretch of operators."""
    ops = step.run.ops
    heights = [in_use[op.index - start] for op in ops]
    stretch = len(ops) // _MOMENTS + 1
    tops = (max(range(at, min(at + stretch, len(ops))), key=heights.__getitem__) for at in range(0, len(ops), stretch))
    return [Moment(top, step.kernels[top].phase, heights[top]) for top in tops]
