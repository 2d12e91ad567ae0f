"""One pass over a recorded step that settles what each operator is and costs."""

from collections import Counter
from fractions import Fraction
from functools import cached_property
from operator import attrgetter

from tracer.analysis.attention import AttentionFinder
from tracer.analysis.cache import Cache, find_cache, reprojections
from tracer.analysis.experts import find_mixtures
from tracer.analysis.index import Index
from tracer.analysis.ledger import Kernel, Row, Setup
from tracer.analysis.lookups import check_bounds, table_lookups
from tracer.analysis.norms import norm_operators
from tracer.analysis.pricing import NO_ROLE, Pricer, Role
from tracer.analysis.weights import buffer_weights, weight_uses
from tracer.capture.records import Op, Storage
from tracer.capture.run import Run


class PricedStep:
    def __init__(self, run: Run, setup: Setup) -> None:
        self.run, self.setup = run, setup
        self.index, self.pricer = Index(run), Pricer()
        self.pass_tokens = max(setup.tokens // setup.grad_accum, 1)
        if not run.is_real:
            check_bounds(self.index, setup.batch_size)
        self.attention = AttentionFinder(self.index, self.pricer)
        self.roles: dict[Op, Role] = dict.fromkeys(norm_operators(self.index), Role("norm"))
        self.roles |= dict.fromkeys(table_lookups(self.index), Role("embedding"))
        self.roles |= self.attention.roles
        self.uses = weight_uses(self.index, self.pricer, self.roles)
        self.mixtures = find_mixtures(self.index, self.pricer, self.uses, self.pass_tokens)
        self._mark_waste()
        self._mark_spared_bytes()
        self.kernels = self._kernels()  # one for each operator

    @cached_property
    def cache(self) -> Cache:
        return find_cache(self.index, self.attention.keys_and_values, self.setup)

    @cached_property
    def buffer_weights(self) -> set[Storage]:
        return buffer_weights(self.index, self.uses, self.attention.roles) - self.cache.after.keys()

    def times(self, op: Op) -> int:
        """How many runs of the step this operator stands for."""
        return self.run.repeats if op.index in self.run.repeated else 1

    def rows(self) -> list[Row]:
        ops = self.run.ops
        counts = Counter(zip(map(attrgetter("site.module"), ops), self.kernels, strict=True))
        if self.run.repeats > 1:
            for op, kernel in zip(ops, self.kernels, strict=True):
                counts[op.site.module, kernel] += self.times(op) - 1
        return [tuple.__new__(Row, (*key, calls)) for key, calls in counts.items()]  # Row(...) takes twice as long

    def _mark_waste(self) -> None:
        needed = {}
        for mixture in (each for each in self.mixtures if each.needed < 1):
            owed = Fraction(0)  # rounding is carried on, so that the sum over the products is exact
            for use in mixture.uses:
                flops = self.pricer.plain(use.op.call)[1].matmul_flops
                whole, owed = divmod(flops * mixture.needed + owed, 1)
                needed[use.op] = Fraction(whole, flops)
        if self.setup.mode == "decode":
            needed |= reprojections(self.cache, self.uses, self.pass_tokens)
        self.roles |= {op: Role(needed=share) for op, share in needed.items()}

    def _mark_spared_bytes(self) -> None:
        """Products read weights as they are stored; in decode, only the experts that tokens are expected to choose."""
        touched: dict[Op, tuple[float, float]] = {}
        if self.setup.mode == "decode":
            for mixture in (each for each in self.mixtures if each.needed == 1):
                busy = min(float(mixture.share) * mixture.tokens, 1.0)  # the share that balanced routing reads
                touched |= {use.op: (busy, mixture.touched_share / busy) for use in mixture.uses if not use.gathered}
        for op, operand, (parameter, *_), _ in self.uses:
            is_direct = operand.storage is parameter.value.storage
            stored = parameter.stored_bytes / max(operand.storage.nbytes, 1) if is_direct else 1
            busy, expected = touched.get(op, (1, 1))
            if stored * expected != 1:
                read = operand.spec.nbytes * (busy if len(operand.spec.shape) == 3 and "grouped" in op.call.op else 1)
                spared = round(read * (1 - stored * expected))
                self.roles[op] = self.roles.get(op, NO_ROLE)._replace(bytes_spared=spared)

    def _kernels(self) -> list[Kernel]:
        roles, pricer = self.roles, self.pricer
        known: dict[object, Kernel] = {}
        kernels = []
        for op in self.run.ops:
            cause = op.cause
            _, phase, file, line = op.site
            key = (op.call, roles.get(cause or op), cause and cause.call, phase, file, line)
            kernel = known.get(key)
            if kernel is None:
                role = key[1] or NO_ROLE
                role = role if cause is None else pricer.inherited(cause.call, role)
                kernel = known[key] = pricer.kernel(op.call, role, phase, file, line)
            kernels.append(kernel)
        return kernels
