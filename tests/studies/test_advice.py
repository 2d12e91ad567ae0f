"""Advice. The oracle is a direct trace with the options that it gives."""

import json
import pickle
from functools import cache
from itertools import product

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM

import tracer
from tests.support import meta, small_config
from tracer.cli import main

SIZES = {"hidden_size": 256, "intermediate_size": 1024, "num_attention_heads": 4, "num_key_value_heads": 4}
with torch.device("meta"):
    LLAMA = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_hidden_layers=5, **SIZES)).bfloat16()
TRAINING = {"seq_len": 2048, "mode": "train", "batch_size": 4}
COMMAND = "gpt2 --set n_layer=1 --seq-len 1k --mode train --batch-size 256 --device l4 --tuned"


def with_room(nbytes):
    return tracer.Device.like("h100", memory_gb=nbytes / 1e9)


def assert_promises_hold(model, options, device, tuned=False):
    t = tracer.trace(model, **options)
    advice = t.advise(device, tuned=tuned)
    assert advice
    for change in advice:
        followed = tracer.trace(model, **options | change.options)
        e = followed.on(device, tuned=tuned)
        assert (change.seconds, change.bytes_per_device) == pytest.approx((e.seconds, e.bytes_per_device), rel=0.01)
        assert (change.fits, change.devices) == (e.fits, e.devices)
        assert (e.global_batch, followed.trainable_params) == (t.on(device).global_batch, t.trainable_params)
        assert all(options.get(name) != value for name, value in change.options.items())
    assert [change.is_exact for change in advice] == sorted((change.is_exact for change in advice), reverse=True)
    return advice


def test_a_remedy_that_barely_fits_is_called_tight_and_a_roomy_one_is_named():
    t = tracer.trace(LLAMA, **TRAINING)
    cheapest = t.advise(with_room(0.9 * t.memory.peak)).cheapest
    advice = t.advise(tracer.Device.like("h100", memory_gb=1.02 * cheapest.bytes_per_device / 1e9, reserve_gb=0))
    assert advice.cheapest.is_tight and " tight " in str(advice)
    named = dict(advice.remedies)["Tight"].partition("or take ")[2].partition(":")[0]
    assert [(each.fits, each.is_tight) for each in advice if each.flags == named] == [(True, False)]


def test_a_step_that_fits_is_offered_speed_first_and_then_memory():
    advice = assert_promises_hold(LLAMA, TRAINING | {"recompute": True, "batch_size": 1, "grad_accum": 4}, "h100")
    assert advice[0].lost_seconds < 0 and advice.cheapest is None
    assert {"recompute": False} in [change.options for change in advice]
    assert [change.is_exact for change in advice if "optimizer" in change.options] == [False]


def test_an_optimizer_that_treats_the_embedding_apart():
    """50,257 x 128 is no multiple of a block of 256, so its moments stay in 16 bits."""
    config = small_config("gpt2", num_hidden_layers=12, hidden_size=128, vocab_size=50_257)
    step = {"seq_len": 16, "mode": "train", "loss": "fused", "recompute": True}
    advice = assert_promises_hold(config, step, "h100")
    assert {"optimizer": "adamw8bit"} in [change.options for change in advice]


def test_what_a_compiler_keeps_of_a_deep_model():
    config = small_config("t5", num_layers=6, num_decoder_layers=6)
    assert_promises_hold(config, {"seq_len": 512, "mode": "train", "loss": "fused"}, "h100", tuned=True)


def test_decode_with_layers_that_wait_for_the_host_and_others_that_do_not():
    kinds = ["sliding_attention"] * 3 + ["full_attention"]
    config = small_config("gemma2", num_hidden_layers=20, layer_types=kinds * 5, sliding_window=64, head_dim=128)
    assert_promises_hold(config, {"seq_len": 8192, "mode": "decode", "batch_size": 64}, "h100")


@cache
def every_recipe():
    return [
        tracer.trace(LLAMA, **TRAINING | {"batch_size": batch, "grad_accum": 4 // batch}, loss=loss, recompute=how)
        for batch, loss, how in product((4, 2, 1), (None, "fused"), (False, "selective", True))
    ]


@settings(max_examples=2, deadline=None, derandomize=True)
@given(st.sampled_from(range(15, 90)))
def test_the_cheapest_change_is_as_fast_as_any_that_fits(percent):
    t = every_recipe()[0]
    device = with_room(percent / 100 * t.memory.peak)
    fastest = min(e.seconds for each in every_recipe() if (e := each.on(device)).fits)
    advice = t.advise(device)
    assert advice[0].fits and advice[0].seconds <= 1.02 * fastest
    assert advice.cheapest == advice[0]


@pytest.mark.parametrize("share", [0.1, 0.6])
def test_the_remedies_of_an_estimate_are_those_of_the_advice(share):
    t = tracer.trace(LLAMA, **TRAINING | {"seq_len": 64, "batch_size": 2})
    device = with_room(share * t.memory.peak)
    assert t._remedies(t.on(device)) == t.advise(device).remedies != []


def test_a_sharded_step_keeps_its_devices_and_global_batch():
    options = TRAINING | {"seq_len": 16, "batch_size": 1, "parallel": tracer.Parallel(dp=4)}
    device = with_room(0.7 * tracer.trace(LLAMA, **options).tuned.memory.peak)
    cheapest = assert_promises_hold(LLAMA, options, device, tuned=True).cheapest
    assert cheapest.is_exact and cheapest.options["parallel"].devices == 4


def test_a_cache_that_is_too_large_is_narrowed_or_split():
    options = {"seq_len": 8192, "mode": "decode", "batch_size": 64}
    advice = assert_promises_hold(LLAMA, options, with_room(0.8 * tracer.trace(LLAMA, **options).memory.peak))
    assert advice.cheapest.options == {"kv_dtype": "fp8"}
    assert advice[0].options == {"parallel": tracer.Parallel(tp=2)}
    assert "It changes the numerics" in " ".join(str(advice).split())


class Contrastive(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(100, 64)

    def forward(self, ids):
        pooled = self.table(ids).tanh().mean(1)
        return (pooled @ pooled.T).logsumexp(1).mean()


@pytest.mark.parametrize("model", [Contrastive(), nn.Sequential(nn.Conv1d(4, 64, 3), nn.BatchNorm1d(64))])
def test_another_micro_batch_is_not_exact_where_samples_meet(model):
    advice = tracer.trace(model, 512, mode="train", batch_size=8).advise("h100")
    assert {change.is_exact for change in advice if "batch_size" in change.options} == {False}
    assert 1 not in [change.options.get("batch_size") for change in advice]


def test_inference_that_does_not_fit_is_told_the_batch_that_does():
    three, four = (tracer.trace(LLAMA, 8192, mode="decode", batch_size=n).on("h100").bytes_per_device for n in (3, 4))
    advice = tracer.trace(LLAMA, 8192, mode="decode", batch_size=8).advise(with_room((three + four) / 2))
    assert "3 of the 8 fit at once" in str(advice)


def test_a_model_of_one_batch_size_gets_the_other_advice():
    model = nn.Sequential(nn.Embedding(100, 64), nn.Unflatten(0, (2, 2)), nn.Linear(64, 512), nn.GELU())
    advice = tracer.trace(model, 512, mode="train", batch_size=4).advise("h100")
    assert advice and not any("batch_size" in change.options for change in advice)


def test_given_inputs_keep_their_batch():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(64, 512), nn.GELU(), nn.Linear(512, 64)) for _ in range(3)))
    advice = assert_promises_hold(model, {"inputs": meta(4096, 64), "mode": "train"}, "h100")
    assert not any("batch_size" in change.options for change in advice)


@pytest.mark.parametrize("vocabulary, named", [(8001, ["vocabulary of 8,001", "8,064"]), (8000, [])])
def test_an_unaligned_vocabulary_is_named(vocabulary, named):
    model = nn.Sequential(nn.Embedding(vocabulary, 256), nn.Linear(256, vocabulary)).bfloat16()
    sizes = tracer.trace(model, 512).advise("h100").sizes
    assert len(sizes) == bool(named) and all(words in sizes[0] for words in named)


def test_a_trace_with_no_model_or_a_changed_one_is_refused():
    model = nn.Sequential(nn.Linear(8, 8))
    t = tracer.trace(model, inputs=meta(2, 8))
    with tracer.record(model) as recorded:
        model(torch.zeros(2, 8))
    for each in (pickle.loads(pickle.dumps(t)), recorded):
        with pytest.raises(tracer.TraceError, match="saved or recorded"):
            each.advise("h100")
    model.append(nn.Linear(8, 8))
    with pytest.raises(tracer.TraceError, match="has changed"):
        t.advise("h100")
    assert "has changed" in t.to_page(with_room(100))


def test_the_command_names_a_change_whose_flags_make_it_fit(capsys):
    def as_json(*more):
        assert main([*COMMAND.split(), *more, "--format", "json"]) == 0
        return json.loads(capsys.readouterr().out)

    cheapest = as_json("--advise")["advice"]["cheapest"]
    followed = as_json(*cheapest["flags"].split())["estimate"]
    assert followed["fits"] and followed["seconds"] == pytest.approx(cheapest["seconds"], rel=0.01)
    assert main(COMMAND.split()) == 0
    assert "To fit" in capsys.readouterr().out
