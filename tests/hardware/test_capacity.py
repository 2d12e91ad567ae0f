"""`fits` and `largest_batch`. The oracle is a direct trace at that batch."""

import pickle
from dataclasses import replace
from functools import partial, reduce
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import tracer
from tests.support import meta
from tracer.analysis.growth import Allocation, fit_growth
from tracer.hardware.estimate import Estimate

with torch.device("meta"):
    LLAMA = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=2, hidden_size=512))
TINY_GPU = tracer.Device.like("h100", memory_gb=0.05)


class Tokens(nn.Module):
    def __init__(self, then):
        super().__init__()
        self.table, self.then = nn.Embedding(100, 64, device="meta"), then

    def forward(self, ids):
        return self.then(self.table(ids))


def is_largest(size, step, device, devices=None):
    return step(batch_size=size).on(device, devices).fits and not (
        step(batch_size=size + size // 50 + 1).on(device, devices).fits
    )


def test_llama_7b_at_4600_tokens_does_not_fit_a_t4():
    t = tracer.trace("llama-2-7b", 4600, mode="decode")
    assert 14.56 * 2**30 < t.memory.peak < 16e9
    assert (t.on("t4").fits, t.on("t4").largest_batch) == (False, 0)


@pytest.mark.parametrize(
    "options, devices",
    [
        ({"mode": "decode"}, 2),
        ({"mode": "forward", "batch_size": 10**5}, 1),
        ({"mode": "train", "autocast": "bfloat16"}, 1),
        ({"mode": "train", "recompute": True, "batch_size": 3}, 8),
        ({"mode": "train", "parallel": tracer.Parallel(fsdp=2, tp=2), "grad_accum": 2}, 4),
    ],
)
def test_the_largest_batch_is_that_of_a_direct_trace_also_once_saved(options, devices):
    step = partial(tracer.trace, LLAMA, 16, **options)
    t = step()
    live, loaded = t.on("l4", devices), pickle.loads(pickle.dumps(t)).on("l4", devices)
    assert is_largest(live.largest_batch, step, "l4", devices)
    assert (loaded.largest_batch, loaded.bytes_per_device) == (live.largest_batch, live.bytes_per_device)
    assert not (live.largest_batch_is_bound or loaded.largest_batch_is_bound)


@pytest.mark.parametrize(
    "then",
    [
        lambda x: x.mean(1) @ x.mean(1).T,  # quadratic, as a contrastive loss is
        lambda x: torch.cat([chunk.repeat(1, 1, 8).sum(-1) for chunk in x.split(64)]),  # its growth ends at 64
        lambda x: torch.stack([row.repeat(1, 64) for row in x]),  # its operators grow with the batch
    ],
)
def test_memory_that_is_no_line_in_the_batch(then):
    step = partial(tracer.trace, Tokens(then), 8)
    assert is_largest(step().on(TINY_GPU).largest_batch, step, TINY_GPU)


def test_given_inputs_have_a_bound_that_leaves_weights_and_their_casts_out():
    model = nn.Sequential(*(nn.Linear(1024, 1024, device="meta") for _ in range(4)))

    device = tracer.Device.like("l4", memory_gb=0.5)

    def on(batch_size):
        return tracer.trace(model, inputs=meta(batch_size, 4, 1024), mode="train", autocast="bfloat16").on(device)

    e = on(1)
    assert e.largest_batch_is_bound and "at least" in e.facts()[4][1]
    assert on(e.largest_batch).fits and not on(e.largest_batch * 11 // 10).fits


def test_a_file_of_version_1_has_a_bound():
    e = tracer.load(Path(__file__).parents[1] / "data" / "saved-v1-train.json").on("h100")
    assert e.largest_batch_is_bound
    assert tracer.trace("gpt2", 128, mode="train", batch_size=e.largest_batch, overrides={"n_layer": 2}).on("h100").fits


def test_a_model_that_has_changed_since_its_trace_is_not_believed():
    model = Tokens(nn.Linear(64, 64, device="meta"))
    t = tracer.trace(model, 8)
    model.then = nn.Linear(64, 4096, device="meta")
    assert t.on(TINY_GPU).largest_batch_is_bound


class Deep(nn.Module):
    """With as many tokens as its width, weights and activations are alike in size."""

    def __init__(self, then):
        super().__init__()
        self.tokens = Tokens(then)
        self.layers = nn.ModuleList(nn.Sequential(nn.Linear(64, 64, device="meta"), nn.GELU()) for _ in range(12))

    def forward(self, ids):
        return reduce(lambda x, layer: layer(x), self.layers, self.tokens(ids))


@pytest.mark.parametrize("tuned", [False, True])
@pytest.mark.parametrize(
    "then", [nn.Identity(), lambda x: x + (x.flatten(0, 1) @ x.flatten(0, 1).T).sum()], ids=["linear", "quadratic"]
)
@pytest.mark.parametrize("batch_size", [1, 3])
def test_a_deep_model_learns_its_growth_from_a_few_layers(batch_size, then, tuned):
    traces = []
    model = Deep(then)
    model.register_forward_pre_hook(lambda module, _: log(len(module.layers)))
    log = traces.append

    def step(batch_size):
        t = tracer.trace(model, 64, mode="train", batch_size=batch_size)
        return (t.tuned if tuned else t).ledger

    growth = step(batch_size).growth
    assert traces == [12, 3, 3] and len(model.layers) == 12
    assert growth.peak(50) == pytest.approx(step(50).footprint.memory.peak, rel=0.001)


def test_fit_and_time_need_no_other_trace():
    ledger = replace(tracer.trace(LLAMA, 16, mode="train").ledger, at_batch=pytest.fail)
    e = Estimate(ledger, "h100", devices=8)
    assert e.fits and e.seconds > 0


@given(
    st.lists(st.tuples(st.integers(0, 9), st.integers(1, 9), st.integers(1, 10**6), st.integers(0, 1)), min_size=1),
    st.integers(1, 8),
    st.integers(1, 10**6),
)
def test_two_batches_give_the_peak_at_any_other(lives, traced, wanted):
    def at(batch):
        return [Allocation(born, born + span, size * batch**power, False, False) for born, span, size, power in lives]

    peak = max(sum(each.nbytes for each in at(wanted) if each.born <= time < each.freed) for time in range(10))
    assert fit_growth(traced, at(traced), at(traced + 1)).peak(wanted) == peak


@pytest.mark.parametrize(("filled", "is_tight"), [(0.85, False), (0.9, True), (0.99, True), (1.01, False)])
def test_a_training_step_that_nearly_fills_the_card_is_called_tight(filled, is_tight):
    def printed(mode):
        t = tracer.trace(nn.Linear(4096, 4096, device="meta"), inputs=meta(1, 4096), mode=mode)
        return str(t.on(tracer.Device.like("h100", memory_gb=t.memory.peak / filled / 1e9, reserve_gb=0)))

    assert ("expandable_segments" in printed("train")) == is_tight
    assert "expandable_segments" not in printed("forward")
