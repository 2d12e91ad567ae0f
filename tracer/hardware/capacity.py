"""What one device holds when a traced step is split ideally, and how many sequences would fit."""

from tracer.analysis.ledger import Ledger


def _state_and_batch(ledger: Ledger) -> tuple[int, int]:
    """Bytes that do not depend on the batch, and the most that do."""
    memory = ledger.footprint.memory
    if ledger.setup.mode != "train":
        return memory.weights, memory.peak - memory.weights
    state = memory.weights + memory.gradients + memory.optimizer
    # The peak may fall where gradients have replaced activations, so take the state off the whole curve. Gradients
    # are taken to appear evenly over the backward pass, unless earlier micro-batches have left them there.
    absent = memory.gradients if ledger.setup.grad_accum == 1 else 0
    forward, backward = ([m.nbytes for m in memory.timeline if m.phase == phase] for phase in ("forward", "backward"))
    curve = [nbytes + absent for nbytes in forward]
    curve += [nbytes + absent * left // len(backward) for left, nbytes in enumerate(reversed(backward))]
    return state, max(memory.activations, max(curve, default=0) - state)


def bytes_per_device(ledger: Ledger, split: int) -> int:
    """The peak on each of `split` devices. Replicas in training share their state but not their activations."""
    peak = ledger.footprint.memory.peak
    if ledger.setup.mode != "train":
        return -(-peak // split)
    state, batch = _state_and_batch(ledger)
    return peak if split == 1 else min(peak, -(-state // split) + batch)


def largest_batch(ledger: Ledger, split: int, capacity: int) -> int | None:
    """The `batch_size` that would fill `capacity` bytes on each device; None if memory does not grow with it."""
    state, batch = _state_and_batch(ledger)
    traced = ledger.setup.batch_size
    fits = bytes_per_device(ledger, split) <= capacity
    if not batch:
        return None if fits else 0
    sharers = split if ledger.setup.mode == "train" else 1
    largest = max((capacity * split - state) * traced // (batch * sharers), 0)
    return max(largest, traced) if fits else min(largest, traced - 1)  # the traced batch itself is known exactly
