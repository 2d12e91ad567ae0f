"""A trace has the kernels that CUDA would pick."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import tracer
from tests.support import Function, meta, trace_function

attend = F.scaled_dot_product_attention
FROM_2_14 = torch.__version__ >= "2.14"
# On an H100, a real call moves cuDNN to the front for the rest of the process.
USUAL_ORDER = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH, SDPBackend.CUDNN_ATTENTION]
HALF = {"dtype": torch.float16}


def is_fused(t):
    return "scaled_dot_product_attention" in t.by("op")


def calls(t, op):
    return sum(row.calls for row in t.ledger.rows if row.kernel.op == op)


def dtypes(t, *ops):
    return [kernel.dtype for kernel in dict.fromkeys(row.kernel for row in t.ledger.rows) if kernel.op in ops]


@pytest.mark.parametrize(
    "query, key, dtype, masked, fused",
    [
        ((2, 4, 6, 8), (2, 4, 6, 8), torch.float32, True, True),
        ((2, 4, 6, 8), (2, 4, 6, 8), torch.float64, False, False),
        ((3, 2, 4, 6, 8), (3, 2, 4, 6, 8), torch.float16, False, False),
        ((6, 8), (6, 8), torch.float16, False, False),
        ((4, 6, 8), (4, 6, 8), torch.float16, False, FROM_2_14),
        ((2, 4, 6, 8), (1, 4, 6, 8), torch.float16, False, False),
        ((2, 4, 6, 7), (2, 4, 6, 7), torch.float16, False, True),  # flash attention pads its heads
        ((2, 4, 6, 7), (2, 4, 6, 7), torch.float16, True, False),
        ((2, 4, 6, 6), (2, 4, 6, 6), torch.float32, False, False),
        ((2, 4, 6, 8), (2, 2, 6, 8), torch.float16, False, True),
        ((2, 4, 6, 8), (2, 2, 6, 8), torch.float16, True, FROM_2_14),
        ((2, 4, 6, 8), (2, 2, 6, 8), torch.float32, False, FROM_2_14),
        ((2, 4, 6, 512), (2, 4, 6, 512), torch.float16, False, True),
    ],
)
@pytest.mark.parametrize("mode, passes", [("forward", 1), ("train", 3)])
def test_attention_is_fused_where_cuda_has_a_kernel(query, key, dtype, masked, fused, mode, passes):
    def forward(self, x):
        mask = torch.ones(6, 6, dtype=torch.bool).tril() if masked else None
        return attend(self.q + x, self.k + x, self.k - x, mask, is_causal=not masked, enable_gqa=len(query) > 2)

    q, k = (nn.Parameter(meta(*shape, dtype=dtype)) for shape in (query, key))
    with sdpa_kernel(USUAL_ORDER, set_priority=True):
        t = tracer.trace(Function(forward, q=q, k=k), inputs=meta(1, dtype=dtype), mode=mode)
    assert is_fused(t) == fused
    assert t.matmul_flops == t.by("kind")["attention"].matmul_flops == passes * 4 * q.numel() // 6 * (6 * 7 // 2)


def test_the_math_backend_has_the_memory_that_was_measured():
    """https://github.com/Comfy-Org/ComfyUI/pull/15135, over the inputs."""
    for tokens, measured in ((4000, 3.99), (8000, 15.48)):
        inputs = [meta(1, heads, tokens, 128, **HALF) for heads in (28, 4, 4)] + [meta(tokens, tokens, **HALF)]
        with sdpa_kernel(SDPBackend.MATH):
            t = trace_function(lambda *each: attend(*each, enable_gqa=True), *inputs)
        assert (t.memory.peak - sum(each.nbytes for each in inputs)) / 2**30 == pytest.approx(measured, rel=0.01)


def test_sdpa_kernel_holds_for_its_block_alone():
    def forward(x):
        x = attend(x, x, x) + attend(x, x + 1, x + 2)
        with sdpa_kernel(SDPBackend.MATH):
            x = attend(x, x + 1, x + 2)
        return attend(x, x + 1, x + 2)

    t = trace_function(forward, meta(2, 3, 5, 8))
    assert (calls(t, "scaled_dot_product_attention"), calls(t, "_safe_softmax")) == (3, 1)


def test_attention_that_no_allowed_kernel_takes_fails_as_on_cuda():
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION), pytest.raises(tracer.TraceError, match="No available kernel"):
        trace_function(lambda x: attend(x, x, x), meta(2, 3, 5, 8))


@settings(max_examples=12, deadline=None, derandomize=True)
@given(st.integers(1, 3), st.integers(2, 5), st.booleans(), st.sampled_from([None, 0.3, -2.0]))
def test_written_out_attention_replays_to_torchs_result(group, keys, is_causal, scale):
    inputs = tuple(torch.randn(2, *size, 4, dtype=torch.float64) for size in [(2 * group, 4), (2, keys), (2, keys)])
    model = Function(lambda _, *each: attend(*each, is_causal=is_causal, scale=scale, enable_gqa=True))
    replayed = fx.Interpreter(model, graph=tracer.trace(model, inputs=inputs).graph).run(*inputs)
    with sdpa_kernel(SDPBackend.MATH):
        torch.testing.assert_close(replayed, model(*inputs))


def test_cudnn_uses_tf32_unless_it_is_switched_off():
    model = nn.Sequential(nn.Conv1d(3, 4, 2), nn.Linear(7, 5), nn.GRU(5, 6))
    ops = ("convolution", "addmm", "cudnn_rnn")
    assert dtypes(tracer.trace(model, inputs=meta(2, 3, 8)), *ops) == ["tf32", "float32", "tf32"]
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        assert dtypes(tracer.trace(model, inputs=meta(2, 3, 8)), *ops) == ["float32"] * 3


@pytest.mark.parametrize("mode", ["forward", "train"])
def test_a_product_has_the_precision_that_was_set_when_it_ran(mode):
    def forward(self, x):
        for precision in ("highest", "high", "highest"):
            torch.set_float32_matmul_precision(precision)
            x = self.layer(x)
        return x

    t = tracer.trace(Function(forward, layer=nn.Linear(4, 4)), inputs=meta(3, 4), mode=mode)
    assert dtypes(t, "addmm") == ["float32", "tf32"]
    assert sum(row.calls for row in t.ledger.rows if row.kernel.dtype == "tf32") == 1


RECURRENT = {
    "lstm": lambda: nn.LSTM(4, 6, 2, batch_first=True, bidirectional=True),
    "projected": lambda: nn.LSTM(4, 6, 2, proj_size=3),
    "gru": lambda: nn.GRU(4, 6, 3, bias=False),
    "relu": lambda: nn.RNN(4, 6, nonlinearity="relu"),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_stack_is_one_call_with_the_products_of_its_steps(name):
    model, x = Function(lambda self, x: self.rnn(x)[0], rnn=RECURRENT[name]()), torch.randn(5, 7, 4)
    t = tracer.trace(model, inputs=x, mode="train")
    with torch.backends.cudnn.flags(enabled=False):
        by_steps = tracer.trace(model, inputs=x, mode="train")
    assert (calls(t, "cudnn_rnn"), calls(t, "cudnn_rnn_backward")) == (1, 1)
    assert (t.matmul_flops, t.matmul_params) == (by_steps.matmul_flops, by_steps.matmul_params)
    torch.testing.assert_close(fx.Interpreter(model, graph=tracer.trace(model, inputs=x).graph).run(x), model(x))


def test_a_packed_sequence_is_one_call():
    def forward(self, x):
        return self.rnn(nn.utils.rnn.pack_padded_sequence(x, [5, 2]))[0].data

    t = tracer.trace(Function(forward, rnn=nn.GRU(4, 6)), inputs=meta(5, 2, 4), mode="train")
    assert (calls(t, "cudnn_rnn"), t.by("op")["cudnn_rnn"].matmul_flops) == (1, 2 * (5 + 2) * 3 * 6 * (4 + 6))


@pytest.mark.parametrize("kind, reported", [(nn.LSTM, 736_000_000), (nn.GRU, 864_000_000)])
def test_training_keeps_cudnns_reserve(kind, reported):
    """https://github.com/pytorch/pytorch/issues/2895, with the sizes that its parameter counts and bytes imply."""
    model = Function(lambda self, x: self.rnn(x)[0], rnn=kind(123, 320, 4, device="meta"))
    graph = tracer.trace(model, inputs=meta(500, 50, 123), mode="train").graph
    node = next(node for node in graph.nodes if node.target is torch.ops.tracer.cudnn_rnn.default)
    assert node.meta["val"][-1].nbytes == reported


@pytest.mark.parametrize("kind, gates, op", [(nn.LSTMCell, 4, "lstm"), (nn.GRUCell, 3, "gru")])
def test_a_cell_is_two_products_and_one_kernel(kind, gates, op):
    model, x = Function(lambda self, x: self.cell(x, self.cell(x))[0], cell=kind(4, 6)), torch.randn(3, 4)
    t = tracer.trace(model, inputs=x, mode="train")
    assert calls(t, f"_thnn_fused_{op}_cell") == 2
    assert t.matmul_flops == 2 * 3 * gates * 6 * (2 * 2 * (4 + 6) + 6)  # twice forward and for weights; one state
    torch.testing.assert_close(fx.Interpreter(model, graph=tracer.trace(model, inputs=x).graph).run(x), model(x))


IMAGE_LAYERS = [
    nn.Conv2d(4, 6, 3),
    nn.Conv2d(4, 4, 3, groups=4),
    nn.ConvTranspose2d(4, 6, 2),
    nn.BatchNorm2d(4),
    nn.MaxPool2d(2),
    nn.AvgPool2d(2),
    nn.AdaptiveAvgPool2d(3),
    nn.Upsample(scale_factor=2),
    nn.Upsample(scale_factor=2, mode="bilinear"),
]


@pytest.mark.parametrize("mode", ["forward", "train"])
@pytest.mark.parametrize("layer", IMAGE_LAYERS, ids=str)
def test_channels_stay_last(layer, mode):
    strides = []

    def forward(self, x):
        y = self.layer(x * self.scale)
        strides.append(y.stride())
        return y.permute(0, 2, 3, 1).view(-1, y.shape[1])

    model = Function(forward, layer=layer, scale=nn.Parameter(torch.ones(())))
    x = torch.randn(2, 4, 8, 10).contiguous(memory_format=torch.channels_last)
    tracer.trace(model, inputs=x, mode=mode)
    model(x)
    traced, real = strides
    assert traced == real


def test_a_complex_multiply_add_is_eight_flops():
    t = tracer.trace(nn.Linear(64, 64, dtype=torch.complex64), inputs=meta(10, 64, dtype=torch.complex64))
    assert t.matmul_flops == 8 * 10 * 64 * 64
    z = meta(10, dtype=torch.complex64)
    assert trace_function(lambda a, b: a * b + a, z, z.clone()).flops == 8 * 10


def test_a_grouped_product_of_packed_fp4_counts_both_values_of_a_byte():
    groups, m, k, n = 2, 256, 256, 128
    a, b = meta(m, k // 2, dtype=torch.float4_e2m1fn_x2), meta(groups, n, k // 2, dtype=torch.float4_e2m1fn_x2)
    scales = [meta(*shape, dtype=torch.float8_e8m0fnu) for shape in ((m, k // 32), (groups, n * k // 32))]
    recipe, swizzle = F.ScalingType.BlockWise1x32, F.SwizzleType.SWIZZLE_32_4_4

    def forward(a, b, scale_a, scale_b, offs):
        return F.scaled_grouped_mm(a, b.mT, scale_a, recipe, scale_b, recipe, swizzle, swizzle, offs=offs)

    assert trace_function(forward, a, b, *scales, meta(groups, dtype=torch.int32)).matmul_flops == 2 * m * k * n


@pytest.mark.parametrize("kind, gates", [(nn.LSTMCell, "_thnn_fused_lstm_cell"), (nn.GRUCell, "_thnn_fused_gru_cell")])
def test_the_gates_have_the_right_gradients_on_the_cpu(kind, gates):
    width = len(kind(1, 2).bias_ih)
    shapes = [(3, width), (3, width), (3, 2), (width,), (width,)]
    inputs = [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
    assert torch.autograd.gradcheck(lambda *each: getattr(torch.ops.aten, gates)(*each)[:-1], inputs)
