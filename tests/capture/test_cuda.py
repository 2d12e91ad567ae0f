"""Traces against CUDA's own kernels. Skipped without a GPU."""

import gc

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

import tracer
from tests.support import Function
from tracer.costs.custom import CUSTOM_RULES

if not torch.cuda.is_available():
    pytest.skip("needs a GPU", allow_module_level=True)

triton = pytest.importorskip("triton")
tl = triton.language


def attention(backend, mask):
    def forward(self, x):
        q = self.layer(x).view(2, 128, 4, 64).transpose(1, 2)
        window = torch.ones(128, 128, dtype=torch.bool, device="cuda").tril().triu(-9)
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, q, q, window if mask else None, is_causal=not mask)

    return Function(forward, layer=nn.Linear(256, 256))


def flexible(self, x):
    q = self.layer(x).view(2, 128, 4, 64).transpose(1, 2)
    blocks = create_block_mask(lambda b, h, i, j: i >= j, 1, 1, 128, 128, device="cuda")
    return torch.compile(flex_attention)(q, q, q, block_mask=blocks)


MODELS = {
    "flash": lambda: attention(SDPBackend.FLASH_ATTENTION, False),
    "cudnn": lambda: attention(SDPBackend.CUDNN_ATTENTION, False),
    "efficient": lambda: attention(SDPBackend.EFFICIENT_ATTENTION, True),
    "math": lambda: attention(SDPBackend.MATH, True),
    "flex": lambda: Function(flexible, layer=nn.Linear(256, 256)),
    "encoder": lambda: nn.TransformerEncoderLayer(256, 4, 512, batch_first=True),
    "convolution": lambda: nn.Sequential(nn.Conv1d(128, 32, 3), nn.BatchNorm1d(32), nn.RMSNorm(254)),
    "gru": lambda: Function(lambda self, x: self.gru(x, x[:1, :, :32].contiguous())[0], gru=nn.GRU(256, 32)),
}


@pytest.mark.parametrize("name", MODELS)
def test_a_real_step_records_the_products_of_its_trace(name):
    model = MODELS[name]().cuda().half()
    x = torch.randn(2, 128, 256, device="cuda", dtype=torch.half, requires_grad=True)
    gc.collect()  # what earlier tests left
    allocated = torch.cuda.memory_allocated()
    t = tracer.trace(model, inputs=x, mode="train", optimizer=None)
    assert torch.cuda.memory_allocated() == allocated
    with tracer.record(model) as real:
        model(x).float().mean().backward()
    assert (real.matmul_flops, real.masked_flops) == (t.matmul_flops, t.masked_flops)


def test_autocast_gives_the_dtypes_that_cuda_does():
    seen = []

    def forward(self, x):
        y = self.layer(x)
        results = [y, self.norm(y), y.softmax(-1), y.sum(), y.exp(), F.gelu(y), y @ x.mT, F.rms_norm(y, (8,)), y * x]
        results += [F.scaled_dot_product_attention(x, x, y), F.mse_loss(y, x), y.pow(2), y.mean(), self.lstm(x)[0]]
        seen.append([each.dtype for each in results])

    model = Function(forward, layer=nn.Linear(8, 8), norm=nn.LayerNorm(8), lstm=nn.LSTM(8, 8)).cuda()
    x = torch.ones(2, 3, 8, device="cuda")
    tracer.trace(model, inputs=x, autocast="float16")
    with torch.autocast("cuda"):
        model(x)
    assert seen[0] == seen[1]


@triton.jit
def doubling_kernel(source, target, size: tl.constexpr):
    places = tl.arange(0, size)
    tl.store(target + places, 2 * tl.load(source + places))


def double(x):
    result = torch.empty_like(x)
    doubling_kernel[(1,)](x, result, x.numel())
    return result


def test_a_triton_kernel():
    model, x = Function(lambda _, x: double(x) + 1), torch.ones(16, device="cuda")
    with pytest.raises(tracer.TraceError, match="register_cost"):
        tracer.trace(model, inputs=x)
    with pytest.raises(tracer.TraceError, match="register_cost"), tracer.record(model):
        model(x)
    tracer.register_cost(double, output=torch.empty_like)(lambda x: tracer.Cost(vector_flops=x.numel()))
    try:
        with tracer.record(model) as real:
            result = model(x)
        assert (result.sum(), tracer.trace(model, inputs=x).flops, real.flops) == (48, 32, 32)
    finally:
        CUSTOM_RULES.clear()
