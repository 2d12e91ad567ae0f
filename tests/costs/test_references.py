"""`register_cost(kernel, like=plain)`: one fused run of plain PyTorch."""

import re

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import tracer
from tests.support import Function, meta, trace_function
from tracer.costs.custom import CUSTOM_RULES

ROWS, WIDTH, HIDDEN = 6, 8, 20


@pytest.fixture(autouse=True)
def no_rules_left():
    yield
    CUSTOM_RULES.clear()


def plain_mlp(x, up, down):
    return F.gelu(x @ up) @ down


def launch(x, up, down):
    return x.new_empty(len(x), down.shape[1])


class Launcher(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, up, down):
        return helper(x)

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError


def helper(x):
    return torch.empty_like(x)


class SplitLauncher(torch.autograd.Function):
    @staticmethod
    def forward(x, up, down):
        return x.data_ptr()

    @staticmethod
    def setup_context(ctx, inputs, output):
        raise NotImplementedError

    @staticmethod
    def backward(ctx, grad):
        raise NotImplementedError


@torch.library.custom_op("tests::mlp", mutates_args=())
def operator(x: torch.Tensor, up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    return plain_mlp(x, up, down)


class Block(nn.Module):
    def __init__(self, kernel=plain_mlp):
        super().__init__()
        self.kernel = kernel
        self.up, self.down = nn.Parameter(torch.ones(WIDTH, HIDDEN)), nn.Parameter(torch.ones(HIDDEN, WIDTH))

    def forward(self, x):
        return self.kernel(x, self.up, self.down)


class PlainBlock(Block):
    def forward(self, x):
        return plain_mlp(x, self.up, self.down)


class FastBlock(Block):
    def forward(self, x):
        return torch.empty_like(x)


def stack(make):
    return nn.Sequential(make(), make(), make())


RULES = {
    "function": (launch, plain_mlp, lambda: Block(launch)),
    "autograd": (Launcher, plain_mlp, lambda: Block(Launcher.apply)),
    "apply": (Launcher.apply, plain_mlp, lambda: Block(Launcher.apply)),
    "setup_context": (SplitLauncher, plain_mlp, lambda: Block(SplitLauncher.apply)),
    "operator": (operator, plain_mlp, lambda: Block(operator)),
    "module": (FastBlock, lambda block, x: plain_mlp(x, block.up, block.down), FastBlock),
    "class": (FastBlock, PlainBlock, FastBlock),
    "instance": (FastBlock, PlainBlock(), FastBlock),
    "itself": (plain_mlp, plain_mlp, Block),
}


@pytest.mark.parametrize("rule", RULES)
def test_the_flops_of_the_reference_with_the_bytes_and_memory_of_one_kernel(rule):
    target, like, make = RULES[rule]
    options = {"inputs": meta(ROWS, WIDTH, requires_grad=True), "mode": "train", "optimizer": None}
    plain = tracer.trace(stack(Block), **options)
    tracer.register_cost(target, like=like)
    product, rows, weights = 2 * ROWS * WIDTH * HIDDEN, 4 * ROWS * WIDTH, 2 * 4 * WIDTH * HIDDEN

    t = tracer.trace(stack(make), inputs=meta(ROWS, WIDTH))
    assert (t.matmul_flops, t.matmul_params) == (3 * 2 * product, t.params)
    assert (t.bytes_read, t.bytes_written) == (3 * (rows + weights), 3 * rows)
    assert t.memory.peak == 3 * weights + 3 * rows  # the model's input, and a kernel's input and output
    assert t.by("kind")["matmul"].flops == t.flops
    assert "gelu" not in t.by("op")

    t = tracer.trace(stack(make), **options)
    assert (t.matmul_flops, t.vector_flops, t.audit) == (plain.matmul_flops, plain.vector_flops, plain.audit)
    assert plain.memory.activations - t.memory.activations == 3 * 2 * 4 * ROWS * HIDDEN
    assert 3 * product < t.recomputed_flops < 3 * 2 * product  # the first product and the GELU
    assert t["1"].bytes == (2 * rows + weights) + (3 * rows + 2 * weights)

    assert (t.tuned.flops, t.tuned["1"].bytes) == (t.flops, t["1"].bytes)  # no compiler looks into it
    assert t.tuned.memory.peak <= t.memory.peak

    again = tracer.trace(stack(make), recompute=True, grad_accum=2, **options)
    assert again.matmul_flops == 2 * plain.matmul_flops
    assert again.recomputed_flops <= 2 * (t.recomputed_flops + t.by("phase")["forward"].flops)


def attention_kernel(q, k, v, allowed=None):
    return torch.empty_like(q)


def written_attention(q, k, v, allowed=None):
    allowed = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril() if allowed is None else allowed
    return ((q.float() @ k.float().mT).masked_fill(~allowed, -torch.inf).softmax(-1) @ v.float()).to(q.dtype)


def fused_attention(q, k, v):
    return F.scaled_dot_product_attention(q, k, v, is_causal=True)


@settings(max_examples=6, deadline=None, derandomize=True)
@given(like=st.sampled_from([written_attention, fused_attention]), length=st.integers(100, 3000))
def test_a_causal_reference_gives_causal_pairs_and_keeps_no_scores(like, length):
    tracer.register_cost(attention_kernel, like=like)
    tensors = [meta(2, 3, length, 16, dtype=torch.bfloat16, requires_grad=True) for _ in "qkv"]
    t = trace_function(attention_kernel, *tensors, mode="train")
    pairs = 2 * 3 * length * (length + 1) // 2
    assert t.by("kind")["attention"].matmul_flops == t.matmul_flops == 3 * 4 * 16 * pairs
    assert t.masked_run_flops == 0
    assert t.recomputed_flops >= 2 * 16 * pairs
    assert t.memory.peak < 10 * tensors[0].nbytes


def test_a_mask_that_is_an_argument_counts():
    tracer.register_cost(attention_kernel, like=written_attention)
    t = trace_function(attention_kernel, *[meta(1, 1, 9, 4)] * 3, torch.eye(9, dtype=torch.bool))
    assert t.matmul_flops == 4 * 4 * 9


def test_an_input_that_backward_does_not_need_is_not_kept():
    def kernel(x, scale):
        return torch.empty_like(x)

    def kept(like):
        tracer.register_cost(kernel, like=like)
        model = Function(lambda _, x: kernel(x + 1, 2.0).sum())
        return tracer.trace(model, inputs=meta(1000, requires_grad=True), mode="train").memory.activations

    assert kept(lambda x, scale: (x * scale).sin()) - kept(lambda x, scale: x * scale + 1) == 4 * 1000


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: Block(launch), "launch"),
        (lambda: Block(Launcher.apply), "Launcher"),
        (lambda: Block(SplitLauncher.apply), "SplitLauncher"),
        (FastBlock, "FastBlock"),
    ],
)
def test_the_error_names_what_to_register(make, name):
    with pytest.raises(tracer.TraceError) as refusal:
        tracer.trace(stack(make), inputs=meta(ROWS, WIDTH))
    line = re.search(r"tracer.register_cost\(.*like=\.\.\.\)", str(refusal.value))[0]
    assert line == f"tracer.register_cost({__name__}.{name}, like=...)"
    with pytest.raises(tracer.TraceError, match=r"like=\.\.\. is a blank"):
        exec(line.replace(f"{__name__}.", ""))


@pytest.mark.parametrize(
    ("target", "options", "message"),
    [
        (launch, {"like": 3}, "Pass a function or a module"),
        (launch, {"like": plain_mlp, "output": launch}, "Leave out output="),
        (launch, {"like": PlainBlock}, "Pass an instance"),
        (FastBlock(), {"like": PlainBlock}, "Pass FastBlock"),
        (FastBlock, {"like": lambda x: x}, "the module comes first"),
        (FastBlock, {"like": nn.Linear(3, 4)}, "differ in number or shape"),
    ],
)
def test_bad_references(target, options, message):
    with pytest.raises(tracer.TraceError, match=message):
        tracer.register_cost(target, **options)
        tracer.trace(FastBlock(), inputs=meta(ROWS, WIDTH))


class RealKernel(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, up, down):
        ctx.save_for_backward(x, up, down)
        return x + 1

    @staticmethod
    def backward(ctx, grad):
        return tuple(torch.full_like(each, 7) for each in ctx.saved_tensors)


def real_launch(x, up, down):
    return RealKernel.apply(x, up, down)


class RealBlock(Block):
    def forward(self, x):
        return RealKernel.apply(x, self.up, self.down)


@pytest.mark.parametrize(
    ("target", "like", "make"),
    [
        (RealKernel, plain_mlp, lambda: Block(RealKernel.apply)),
        (real_launch, plain_mlp, lambda: Block(real_launch)),
        (RealBlock, PlainBlock, RealBlock),
    ],
)
def test_a_real_step_runs_the_kernel_and_counts_the_reference(target, like, make):
    tracer.register_cost(target, like=like)
    model = stack(make)
    with tracer.record(model) as t:
        out = model(torch.zeros(ROWS, WIDTH))
        out.sum().backward()
    assert (out.unique().item(), model[0].up.grad.unique().item()) == (3, 7)
    assert t.by("kind")["matmul"].matmul_flops == (3 * 6 - 1) * 2 * ROWS * WIDTH * HIDDEN  # the input needs no gradient


def test_the_error_names_a_kernel_that_is_defined_in_a_function():
    def local_kernel(x):
        return torch.empty_like(x)

    with pytest.raises(tracer.TraceError, match=r"register_cost\(local_kernel, like=\.\.\.\)"):
        trace_function(lambda x: local_kernel(x) + 1, meta(3))


def test_the_error_looks_past_a_generated_launcher():
    generated = {}  # as Triton makes one for each kernel, where there is a GPU
    exec("def dynamic_func(pointer): return pointer.data_ptr()", generated)

    def launch_generated(x):
        generated["dynamic_func"](x)
        return x

    with pytest.raises(tracer.TraceError, match=r"(?s)test_references\.py:.*register_cost\(launch_generated, like="):
        trace_function(launch_generated, meta(3))


def test_the_error_names_the_function_that_launches_a_triton_kernel():
    triton = pytest.importorskip("triton")

    @triton.jit
    def double(pointer):
        pass

    def launch_double(x):
        double[(1,)](x)
        return x

    with pytest.raises(tracer.TraceError, match=r"register_cost\(launch_double, like="):
        trace_function(launch_double, meta(3))
