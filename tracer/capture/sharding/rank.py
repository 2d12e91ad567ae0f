"""What a rank does beyond the step of a lone device: it holds shards, and exchanges weights and gradients."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from math import ceil, prod

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, Shard

from tracer.capture.alone import Alone
from tracer.capture.borrow import Loan
from tracer.capture.layout import Parallel
from tracer.capture.private import local, unrecorded
from tracer.capture.records import BACKWARD, UNKNOWN, WEIGHT, Leaf, Value
from tracer.capture.redirect import redirected
from tracer.capture.run import Parameter
from tracer.capture.sharding import private
from tracer.capture.sharding.tensor_parallel import split_layers
from tracer.capture.structure import ancestors
from tracer.errors import TraceError

_DATA_AXIS = re.compile(r"(d?dp|data|batch)($|_)|replica")  # only its name tells that ranks see different batches


@dataclass(kw_only=True)
class Rank(Alone):
    """Rank 0 of a layout that is asked for, or this process's rank in a model that is already sharded."""

    _replicas: dist.ProcessGroup | None = None  # over which gradients are averaged after the last micro-batch
    _owners: dist.ProcessGroup | None = None  # among which the optimizer's state is shared out (ZeRO stage 1)
    _updated: list[list[Tensor]] = field(default_factory=list)  # the parts that this rank updates, by layer

    def stand_in(self, tensor: Tensor, leaf: Leaf) -> Tensor:
        """Weights are recorded only once they are sharded."""
        part = local(tensor)
        dtype = self.dtype if self.dtype is not None and part.is_floating_point() else part.dtype
        double = torch.empty(part.shape, dtype=dtype, device="meta")
        double = private.with_local(tensor, double) if isinstance(tensor, DTensor) else double
        double = nn.Parameter(double, tensor.requires_grad)
        self.recorder.foreign[id(tensor)] = (tensor, double)
        return double

    @contextmanager
    def arranged(self, loan: Loan) -> Iterator[None]:
        with ExitStack() as stack:
            if self.parallel is None:
                for unit in self._units():
                    unit.borrow(loan)
            elif any(isinstance(weight, DTensor) for weight in self.model.parameters()):
                raise TraceError("The model is already sharded, and traces as it is. Leave parallel= out.")
            else:
                stack.enter_context(private.fake_world(self.parallel.devices))
                stack.callback(private.forget_fsdp, self.modules.values())
                self._apply_layout(self.parallel)
            with self.watched():
                yield

    @contextmanager
    def watched(self) -> Iterator[None]:
        """Follow the shards as they are."""
        self.parallel = self.parallel or self._found_layout()
        self._record_weights()
        with (
            private.sharding_unrecorded(),
            redirected(private.allocate_gathered, partial(self._note_gathered, True)),
            redirected(private.free_gathered, partial(self._note_gathered, False)),
        ):
            yield

    def _units(self) -> list[private.Unit]:
        return [private.Unit(each) for each in self.modules.values() if isinstance(each, FSDPModule)]

    def _apply_layout(self, parallel: Parallel) -> None:
        mesh = init_device_mesh("cpu", (parallel.dp, parallel.fsdp, parallel.tp), mesh_dim_names=("dp", "fsdp", "tp"))
        sizes = {"dp": parallel.dp, "fsdp": parallel.fsdp, "tp": parallel.tp}
        self.recorder.axes = {mesh.get_group(axis).group_name: axis for axis, size in sizes.items() if size > 1}
        if parallel.tp > 1:
            split_layers(self.model, mesh)
        if parallel.dp > 1:
            self._replicas = mesh.get_group("dp")
        if parallel.fsdp == 1 or (parallel.zero < 3 and not self.is_training):
            return
        if parallel.zero == 1:
            self._owners = mesh.get_group("fsdp")
            return
        if self.stored_bytes:
            raise TraceError("FSDP cannot gather quantised weights. Use tp, or trace with dtype='bfloat16'.")
        blocks = [self.modules[path] for path in self.run.layers]
        blocks = [part for block in blocks for part in (block if isinstance(block, nn.ModuleList) else [block])]
        stored = next((weight.dtype for weight in self.model.parameters() if weight.requires_grad), None)
        policy = MixedPrecisionPolicy(self.autocast, stored if self.autocast else None, cast_forward_inputs=False)
        shard = partial(
            fully_shard, mesh=mesh["fsdp"], mp_policy=policy, shard_placement_fn=partial(_axis, parallel.fsdp)
        )
        for block in (*_of_another_dtype(self.model), *_unshared(blocks, self.model)):
            shard(block, reshard_after_forward=parallel.zero == 3)
        shard(self.model, reshard_after_forward=None if parallel.zero == 3 else False)
        if parallel.zero == 2:  # weights are gathered once a step, and stay
            self.model.set_reshard_after_backward(False)  # type: ignore[operator]
            self.run.keeps_gathered = True

    def _found_layout(self) -> Parallel:
        axes = self.recorder.axes
        meshes = {weight.device_mesh for weight in self.model.parameters() if isinstance(weight, DTensor)}
        for mesh in meshes:
            names = mesh.mesh_dim_names or ("tp",) * mesh.ndim
            axes |= {mesh.get_group(dim).group_name: name for dim, name in enumerate(names)}
        sizes, again = {"dp": 1, "fsdp": 1}, False
        for unit in self._units():
            again |= unit.shards_again_after_forward
            for axis, group in unit.process_groups():
                axes[group.group_name], sizes[axis] = axis, max(sizes[axis], group.size())
        for mesh in meshes:
            for dim, name in enumerate(mesh.mesh_dim_names or ()):
                group = mesh.get_group(dim)
                if _DATA_AXIS.match(name) and axes[group.group_name] != "fsdp":
                    axes[group.group_name], sizes["dp"] = "dp", max(sizes["dp"], group.size())
        tp = max((mesh.size() for mesh in meshes), default=1) // prod(sizes.values())
        for wrapper in self.modules.values():
            if isinstance(wrapper, nn.parallel.DistributedDataParallel):
                self._replicas = wrapper.process_group
                axes[wrapper.process_group.group_name], sizes["dp"] = "dp", wrapper.process_group.size()
        return Parallel(sizes["dp"], sizes["fsdp"], tp, 3 if again or sizes["fsdp"] == 1 else 2)

    def _record_weights(self) -> None:
        shapes = {id(shard): shape for unit in self._units() for shard, shape, _ in unit.gathered()}
        tensors = self.recorder.tensors
        for name, weight in self.model.named_parameters():
            part = local(weight)
            with unrecorded():
                held = tensors.adopt(part, Leaf("parameter", name, trainable=weight.requires_grad))
                used = torch.empty(shapes.get(id(weight), part.shape), dtype=part.dtype, device="meta")
            value = Value(None, 0, tensors.spec(used), held.storage, 0)
            stored = self.stored_bytes.get(name)
            stored = held.storage.nbytes if stored is None else stored * part.numel() // weight.numel()
            module = name.rpartition(".")[0]
            parameter = Parameter(name, module, used.numel(), weight.requires_grad, value, stored, weight.numel())
            self.run.parameters[held.storage] = parameter
            self.weights[weight] = parameter

    def _note_gathered(self, is_held: bool, resize: Callable[[Tensor], None], buffer: Tensor) -> None:
        """FSDP frees a gathered weight by resizing its storage, which the dispatcher does not see."""
        storage = self.recorder.value_of(buffer).storage
        is_new = storage not in self.run.released
        times = self.run.released.setdefault(storage, [] if storage.nbytes else [self.recorder.start])
        if is_new:
            storage.nbytes, storage.origin = buffer.numel() * buffer.itemsize, WEIGHT | UNKNOWN
        if is_held == bool(len(times) % 2):
            times.append(self.recorder.clock())
        if self.recorder.is_real:
            resize(buffer)

    def finish(self) -> None:
        for unit in self._units():
            for shard, _, buffer in unit.gathered():
                if buffer is not None and shard in self.weights:
                    self.run.gathered[self.recorder.value_of(buffer).storage] = self.weights[shard]

    def gradients(self) -> list[Tensor]:
        return [local(weight.grad) for weight in self.weights if weight.grad is not None]

    def exchange_gradients(self) -> list[Tensor]:
        updated = []
        for bucket in self._buckets(BACKWARD):
            for weight in bucket:
                if isinstance(weight, DTensor) and isinstance(weight.grad, DTensor):
                    weight.grad = weight.grad.redistribute(placements=weight.placements)  # as an optimizer needs it
            parts = [local(weight).detach() for weight in bucket]
            gradients = [local(weight.grad) for weight in bucket]  # type: ignore[arg-type]
            if self._owners is not None:
                size = self._owners.size()
                parts = [part.view(-1)[: ceil(part.numel() / size)] for part in parts]
                whole = torch._chunk_cat([gradient.reshape(-1) for gradient in gradients], 0, size)  # [size, shard]
                shard = whole.new_empty(whole.shape[1])
                dist.reduce_scatter_tensor(shard, whole.view(-1), group=self._owners)
                gradients = list(shard.split([len(part) for part in parts]))
            if self._replicas is not None:
                torch.ops._c10d_functional.all_reduce_coalesced_(gradients, "avg", self._replicas.group_name)
            for part, gradient in zip(parts, gradients, strict=True):
                part.requires_grad_().grad = gradient
            updated += parts
            self._updated.append(parts)
        return updated

    def exchange_weights(self) -> None:
        if self._owners is None:
            return
        with torch.no_grad():
            for _, parts in zip(self._buckets(self.recorder.locator.phase), self._updated, strict=True):
                shard = torch.cat(parts)
                dist.all_gather_into_tensor(
                    shard.new_empty(len(shard) * self._owners.size()), shard, group=self._owners
                )

    def _buckets(self, phase: str) -> Iterator[list[Tensor]]:
        """The weights that have a gradient, layer by layer. What runs meanwhile belongs to that layer."""
        buckets: dict[tuple[str, torch.dtype], list[Tensor]] = defaultdict(list)
        layers, locator = set(self.run.layers), self.recorder.locator
        for weight, parameter in self.weights.items():
            if weight.grad is not None:
                layer = next((path for path in ancestors(parameter.module) if path in layers), "")
                buckets[layer, weight.dtype].append(weight)
        with locator.during(phase):
            for (locator.module, _), bucket in buckets.items():
                yield bucket
        locator.module = ""


def _axis(ranks: int, weight: Tensor) -> Shard:
    """FSDP cuts the first axis and pads it. A stack of 8 experts over 64 ranks is better cut along another."""
    shape = local(weight).shape
    is_wasteful = len(shape) > 2 and ceil(shape[0] / ranks) * ranks > 1.1 * shape[0]
    return Shard(next((dim for dim, size in enumerate(shape) if is_wasteful and size % ranks == 0), 0))


def _of_another_dtype(model: nn.Module) -> list[nn.Module]:
    """A unit's weights must be of one dtype, so a float32 router in a 16-bit model is a unit of its own."""
    usual = Counter(weight.dtype for weight in model.parameters()).most_common(1)
    owners = [
        (module, {weight.dtype for weight in module.parameters()}) for module in model.modules() if module._parameters
    ]
    return [module for module, dtypes in owners if len(dtypes) == 1 and usual[0][0] not in dtypes][::-1]


def _unshared(blocks: list[nn.Module], model: nn.Module) -> list[nn.Module]:
    """The blocks that have their weights to themselves. FSDP leaves the others' to the whole model."""
    uses: dict[int, int] = defaultdict(int)
    for _, weight in model.named_parameters(remove_duplicate=False):
        uses[id(weight)] += 1
    return [block for block in blocks if (own := list(block.parameters())) and all(uses[id(w)] == 1 for w in own)]
