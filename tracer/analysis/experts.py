"""Finds mixtures of experts from the graph.

A router is a choice of k among E unknown scores. Its experts are the weights, multiplied soon after it, that come in E
parts: a stack, equal slices, or a list of modules. The share that a token uses is measured from those products.
"""

from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction
from itertools import islice, takewhile

from tracer.analysis.index import Index
from tracer.analysis.pricing import Pricer
from tracer.analysis.weights import WeightUse
from tracer.capture.records import UNKNOWN, WEIGHT, Op, producer
from tracer.capture.run import Parameter
from tracer.capture.structure import is_under
from tracer.capture.values import choice_axis, is_choice
from tracer.costs.products import GROUPED

_COMBINES = frozenset({"mul", "bmm", "mm", "gather", "index", "index_select", "where", "masked_fill", "index_add"})


@dataclass(frozen=True)
class Mixture:
    """One call of a layer of experts."""

    uses: list[WeightUse]
    parameters: list[Parameter]  # of all its experts, also those that never ran
    matrices: list[Parameter]  # those of them that are multiplied
    experts: int
    tokens: int
    share: Fraction  # of the experts, that one token uses
    needed: Fraction  # of the products that ran

    @property
    def touched_share(self) -> float:
        """The expected share of experts that at least one token uses."""
        return 1 - (1 - float(self.share)) ** self.tokens


def find_mixtures(index: Index, pricer: Pricer, uses: list[WeightUse], tokens: int) -> list[Mixture]:
    choices = [op for op in index.forward(is_choice) if op.inputs[0].storage.origin & (UNKNOWN | WEIGHT)]
    if not choices and not any(_is_grouped(use) for use in uses):
        return []
    finder = _Finder(index, pricer, uses, choices)
    # The last choice before some experts is their router; an earlier one may have E candidates by chance.
    mixtures = [mixture for choice in reversed(choices) if (mixture := finder.routed_by(choice))][::-1]
    for use in uses:  # routing that needs no scores, such as a hash of the token
        if _is_grouped(use) and use.op not in finder.taken:
            mixtures.append(finder.measured([use], None, use.operand.spec.shape[0], tokens, None))
    return [mixture for mixture in mixtures if mixture.share < 1]


def _is_grouped(use: WeightUse) -> bool:
    return use.op.call.op.removeprefix("aten.") in GROUPED and len(use.operand.spec.shape) == 3


def _width(choice: Op) -> int:
    shape = choice.inputs[0].spec.shape
    return shape[choice_axis(choice.call)] if shape else 1


def _ancestors(path: str) -> Iterator[str]:
    yield path
    while path:
        path = path.rpartition(".")[0]
        yield path


class _Finder:
    def __init__(self, index: Index, pricer: Pricer, uses: list[WeightUse], choices: list[Op]) -> None:
        self.taken: set[Op] = set()
        self._index, self._pricer, self._uses, self._choices = index, pricer, uses, choices
        self._layers = set(index.run.layers)
        self._owned: dict[str, list[Parameter]] = {}  # by each module and list above them
        for parameter in index.run.parameters.values():
            for path in _ancestors(parameter.module):
                self._owned.setdefault(path, []).append(parameter)
        self._multiplied = {parameter for use in uses for parameter in use.parameters}

    def routed_by(self, choice: Op) -> Mixture | None:
        experts = _width(choice)
        if experts < 2:
            return None
        start = bisect_right(self._uses, choice.index, key=lambda use: use.op.index)
        for scope in _ancestors(choice.site.module):
            following = (self._uses[place] for place in range(start, len(self._uses)))
            window = takewhile(lambda use, scope=scope: is_under(use.op.site.module, scope), following)  # type: ignore
            found, container = self._expert_uses(choice, window, experts)
            if found:
                if found[0].op in self.taken:
                    return None
                mixture = self.measured(found, container, experts, choice.inputs[0].spec.numel // experts, choice)
                self.taken.update(use.op for use in found)
                return mixture
            if scope in self._layers:
                break
        return None

    def _expert_uses(self, choice: Op, window: Iterator[WeightUse], experts: int) -> tuple[list[WeightUse], str | None]:
        found: list[WeightUse] = []
        container, end = None, None
        for use in window:
            if end is not None and use.op.index > end:
                break
            parameter, operand = use.parameters[0], use.operand.spec
            shape = parameter.value.spec.shape
            is_stack = len(shape) > 2 and shape[0] == experts and self._pricer.plain(use.op.call)[0] == "matmul"
            is_slice = operand.nbytes // operand.itemsize * experts == parameter.numel
            is_picked = (_is_grouped(use) or use.gathered) and shape[0] <= experts < 2 * shape[0]
            listed = self._list_of_experts(parameter, experts, choice)
            if listed is not None or is_stack or is_slice or is_picked:
                if not found:  # the next router, or the same one called again, ends this mixture
                    later = islice(
                        self._choices, bisect_right(self._choices, use.op.index, key=lambda op: op.index), None
                    )
                    end = next((op.index for op in later if _width(op) == experts), None)
                container = container or listed
                found.append(use)
        return found, container

    def _list_of_experts(self, parameter: Parameter, experts: int, choice: Op) -> str | None:
        containers = self._index.run.containers
        for path in _ancestors(parameter.module):
            if len(containers.get(path, ())) == experts and not is_under(choice.site.module, path):
                return path
        return None

    def measured(
        self, uses: list[WeightUse], container: str | None, experts: int, tokens: int, choice: Op | None
    ) -> Mixture:
        matrices = list(dict.fromkeys(parameter for use in uses for parameter in use.parameters))
        if container is not None:
            parameters = self._owned[container]
            within = {_name_in_expert(each, container) for each in matrices}
            matrices = [each for each in parameters if _name_in_expert(each, container) in within]
        else:  # biases are stacked like their weights
            stacks = {each.value.spec.shape[0] for each in matrices}
            siblings = [each for each in self._owned[matrices[0].module] if each not in self._multiplied]
            shapes = [each.value.spec.shape for each in siblings]
            parameters = matrices + [
                s for s, at in zip(siblings, shapes, strict=True) if len(at) > 1 and at[0] in stacks
            ]
        flops = sum(self._pricer.plain(use.op.call)[1].matmul_flops for use in uses)
        ran = Fraction(flops, max(2 * tokens * sum(each.numel for each in matrices), 1))
        share = min(ran, Fraction(1))
        is_padded = all(use.op.call.name in ("bmm", "baddbmm") and not use.gathered for use in uses)
        if choice is not None and (ran >= 1 or is_padded) and (chosen := self._chosen(choice, uses)):
            share = min(share, Fraction(chosen, experts))
            if self._pricer.plain(uses[0].op.call)[0] == "conv":  # a row is no token there
                ran = Fraction(1)
        needed = share / ran if ran and share < 1 else Fraction(1)
        return Mixture(uses, parameters, matrices, experts, tokens, share, needed)

    def _chosen(self, last: Op, uses: list[WeightUse]) -> int:
        """Experts per token. A router may pick them one at a time, or sort them all and keep the first few."""
        before = bisect_right(self._uses, last.index, key=lambda use: use.op.index)
        since = self._uses[before - 1].op.index if before else -1  # the product that gave the scores
        scores, total = last.call.inputs[0], 0
        for op in self._choices:
            if since < op.index <= last.index and op.call.inputs[0].shape == scores.shape and self._gates(op, uses):
                picks = op.call.outputs[-1]
                if op.call.name == "sort":
                    readers = islice(self._index.after(op), 16)
                    kept = (value.spec for reader in readers for value in reader.inputs if value.storage.op is op)
                    picks = min(kept, key=lambda spec: spec.numel, default=picks)
                total += picks.numel * _width(op) // scores.numel
        return total

    def _gates(self, choice: Op, uses: list[WeightUse]) -> bool:
        """Whether the choice selects among the experts' inputs or results, and is not made just for a statistic."""
        products = {use.op for use in uses}
        chosen, computed = {choice}, set()
        for op in self._index.after(choice):
            if op.index > uses[-1].op.index + 64:
                break
            sources = {producer(value, op) for value in op.inputs}
            is_chosen, is_computed = bool(sources & chosen), op in products or bool(sources & computed)
            if is_chosen and is_computed and (op in products or op.call.name in _COMBINES):
                return True
            if is_chosen:
                chosen.add(op)
            if is_computed:
                computed.add(op)
        return False


def _name_in_expert(parameter: Parameter, container: str) -> str:
    return parameter.name.removeprefix(f"{container}.").partition(".")[2]
