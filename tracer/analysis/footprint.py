"""The figures that follow from storages: the least traffic, and with it memory and the tuned step."""

from collections import defaultdict

from tracer.analysis.cache import Cache
from tracer.analysis.fusion import tuned_rows
from tracer.analysis.ledger import Footprint
from tracer.analysis.memory import measure_memory
from tracer.analysis.step import PricedStep
from tracer.analysis.weights import GATHERS
from tracer.capture.records import BACKWARD, FORWARD, OPTIMIZER, RECOMPUTE, Op, Storage
from tracer.capture.values import reads_only_shapes


def measure_footprint(step: PricedStep) -> Footprint:
    return Footprint(measure_memory(step), _min_bytes(step), step.cache.bytes_per_token, tuned_rows(step))


def _min_bytes(step: PricedStep) -> int:
    """Weights touched, cache read and written, inputs and outputs; in training, gradients and the update too."""
    run, cache = step.run, step.cache
    forward = _bytes_touched(step, (FORWARD,))
    total = _weight_bytes(step, forward)
    total += sum(min(forward.get(storage, 0), held) for storage, held in cache.before.items())
    total += sum(cache.appends.values())
    start = run.ops[0].index if run.ops else 0
    for storage, held in cache.after.items():  # a recurrent state is written whole
        writer = storage.writer(len(storage.writes or ()))
        total += held if writer and writer.index >= start and writer not in cache.appends else 0
    outputs = [value for value in run.outputs if not _repacks(value.storage.op, cache)]
    ends = {value.storage: value.spec.nbytes for value in (*run.inputs, *outputs)}
    total += sum(nbytes for storage, nbytes in ends.items() if storage not in cache and storage not in run.parameters)
    if step.setup.mode == "train":
        total += _weight_bytes(step, _bytes_touched(step, (BACKWARD, RECOMPUTE)))
        total += sum(storage.nbytes for storage in run.gradients)
        total *= step.setup.grad_accum
        updated = _bytes_touched(step, (OPTIMIZER,))
        total += sum(
            nbytes * (1 + bool(storage.writes and storage not in run.gradients)) for storage, nbytes in updated.items()
        )
    return total


def _repacks(op: Op | None, cache: Cache) -> bool:
    return op is not None and op.call.name in ("stack", "cat") and all(value.storage in cache for value in op.inputs)


def _bytes_touched(step: PricedStep, phases: tuple[str, ...]) -> dict[Storage, int]:
    """Of each storage that outlives the step, the bytes that are read at least once."""
    run = step.run
    lasting = {*run.weights, *step.buffer_weights, *step.cache.before, *run.gradients, *run.optimizer_state}
    views: dict[Storage, dict[object, int]] = defaultdict(dict)
    for op in run.ops:
        call = op.call
        if call.is_view or op.site.phase not in phases or op.index in run.repeated:
            continue
        for place, value in enumerate(op.inputs):
            if value.storage in lasting and not reads_only_shapes(call):
                if place == 0 and call.name in GATHERS:
                    indices = sum(each.spec.nbytes for each in op.inputs[1:])
                    views[value.storage][op] = step.pricer.plain(call)[1].bytes_read - indices
                elif place not in call.mutated or OPTIMIZER in phases:
                    views[value.storage][value.offset, value.spec.numel] = value.spec.nbytes
    return {storage: min(sum(sizes.values()), storage.nbytes) for storage, sizes in views.items()}


def _weight_bytes(step: PricedStep, touched: dict[Storage, int]) -> int:
    experts = {parameter: mixture.touched_share for mixture in step.mixtures for parameter in mixture.parameters}
    exact, expected = sum(touched.get(storage, 0) for storage in step.buffer_weights), 0.0
    used = {parameter: storage for storage, parameter in step.run.weights.items()}  # a gathered copy, if there is one
    for parameter, storage in used.items():
        stored = storage.nbytes if storage in step.run.gathered else parameter.stored_bytes
        if parameter in experts:
            expected += stored * experts[parameter]
        elif storage in touched and storage.nbytes:
            exact += touched[storage] * stored // storage.nbytes
    return exact + round(expected)
