"""The time and utilisation of real sharded traces."""

import json
from dataclasses import replace
from functools import partial

import pytest
from torch import nn
from torch.optim import AdamW

import tracer
from tests.support import meta, small_config
from tracer import Device, Parallel
from tracer.cli import main
from tracer.hardware.calibrations import CollectiveConstants, NetworkConstants, TrainingConstants

WIDTH, DEPTH, ITEMSIZE = 8192, 8, 2
LAYER = WIDTH * WIDTH * ITEMSIZE
NVLINK, NETWORK = 450e9, 50e9
H100 = Device.like("h100")
IDEAL = replace(  # collectives run at the rate of their links, and a device in a job is as fast as one alone
    H100,
    architecture=None,  # with no switch that adds
    network=NetworkConstants(1, 0, 0),
    calibration=H100.calibration._replace(collective=CollectiveConstants(0, 0, 1, 0), training=TrainingConstants(0, 1)),
)


def step(tokens, parallel=None, **options):
    layers = (nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False, device="meta")) for _ in range(DEPTH))
    model = nn.Sequential(*layers)
    model.tp_plan = {f"{index}.0": "rowwise" if index % 2 else "colwise" for index in range(DEPTH)}
    inputs = meta(1, tokens, WIDTH)
    return tracer.trace(model, inputs=inputs, mode="train", dtype="bfloat16", parallel=parallel, **options)


def waiting(t, device=IDEAL):
    return t.on(device, tuned=True).schedule.communication_seconds


@pytest.mark.parametrize(("replicas", "rate"), [(8, NVLINK), (32, 8 * NETWORK)])
def test_a_long_backward_hides_all_but_the_last_reduction(replicas, rate):
    one = 2 * LAYER * (replicas - 1) / replicas / rate
    assert waiting(step(32768, Parallel(dp=replicas))) == pytest.approx(one, rel=0.05)


def test_a_slow_network_sets_the_pace_of_sharded_state():
    device = replace(IDEAL, network_gb_s=0.1)
    traffic = 3 * DEPTH * LAYER * 15 / 16  # two gathers and a reduce-scatter
    e = step(64, Parallel(fsdp=16)).on(device, tuned=True)
    assert e.seconds == pytest.approx(traffic / (8 * 0.1e9), rel=0.01)
    assert step(64, Parallel(fsdp=16), grad_accum=4).on(device).seconds == pytest.approx(4 * e.seconds, rel=0.01)
    assert step(64, Parallel(fsdp=8)).on(device).seconds < e.seconds / 100  # one node does not use it


def test_replicas_exchange_gradients_once_however_many_micro_batches():
    device = replace(IDEAL, network_gb_s=0.1)
    once = DEPTH * LAYER / 0.92 / (8 * 0.1e9)  # a tree of two nodes sends the sums once each way
    for grad_accum in (1, 16):
        assert waiting(step(64, Parallel(dp=16), grad_accum=grad_accum), device) == pytest.approx(once, rel=0.01)


def test_tensor_parallel_traffic_is_never_hidden():
    tokens, reductions = 32768, DEPTH - 1  # one for each pair of layers and direction, but for the input's gradient
    each = 2 * tokens * WIDTH * ITEMSIZE * 3 / 4 / NVLINK
    assert waiting(step(tokens, Parallel(tp=4), grad_accum=3)) == pytest.approx(3 * reductions * each)


def test_the_host_sets_the_pace_of_small_tensor_parallel_layers():
    shape = {"num_key_value_heads": 32, "vocab_size": 131072}
    options = {"mode": "train", "grad_dtype": "float32", "grad_accum": 128, "overrides": shape}
    t = tracer.trace("llama-3.2-1b", 4096, parallel=Parallel(dp=2, tp=8), **options)
    e = t.on("h100", tuned=True)
    assert e.tokens_per_second / 16 == pytest.approx(6906, rel=0.1)  # nanotron's, on 2 nodes
    assert e.schedule.launch_seconds > e.schedule.kernel_seconds


def products(t, device=H100, **options):
    return t.on(device, **options).by("kind")["matmul"].seconds


@pytest.mark.parametrize(("replicas", "deviations"), [(2, 0.564), (8, 1.424), (128, 2.595)])  # expected normal maxima
def test_trainers_wait_for_the_slowest(replicas, deviations):
    device = replace(H100, calibration=IDEAL.calibration._replace(training=TrainingConstants(spread=0.1)))
    slowest = products(step(32768), device) * (1 + 0.1 * deviations)
    assert products(step(32768, Parallel(dp=replicas)), device) == pytest.approx(slowest, rel=0.005)


def test_a_long_run_of_products_keeps_the_rate_of_the_power_limit_on_one_device_too():
    t = step(32768)
    # SimuMax's loops of large products on a B200 reach 0.45 to 0.5 of the peak.
    assert 0.45 < t.matmul_flops / products(t, "b200") / 2250e12 < 0.5
    assert any("power limit" in each for each in t.on("b200").assumptions)
    assert not any("power limit" in each for each in t.on("a100").assumptions)
    assert products(step(32768, Parallel(dp=2))) == pytest.approx(products(t), rel=0.04)


def test_an_eager_step_that_waits_for_memory_keeps_its_clocks():
    t = tracer.trace("llama-3.2-1b", 2048, mode="train", batch_size=4, optimizer=partial(AdamW, fused=True))
    assert t.on("h100").seconds == pytest.approx(0.179, rel=0.06)  # measured on an H100
    assert products(t, tuned=True) > 1.15 * products(t)


def test_a_slower_attention_kernel():
    t = tracer.trace("llama-3.2-1b", 65536, overrides={"num_hidden_layers": 1})
    usual, slow = (t.on(Device.like("h100", attention_slowdown=x)).by("kind") for x in (1, 2))
    assert slow["attention"].seconds == pytest.approx(2 * usual["attention"].seconds, rel=0.05)
    assert slow["matmul"] == usual["matmul"]
    mistyped = t.on(Device.like("h100", attention_slowdown=0.07))
    assert mistyped.by("kind")["attention"].seconds == pytest.approx(usual["attention"].flops / 989e12, rel=0.05)
    assert any("0.07 times" in sentence for sentence in mistyped.assumptions)


def test_training_that_hangs_on_the_attention_kernel_says_so(capsys):
    def says_so(estimate):
        return any("cuDNN" in sentence for sentence in estimate.assumptions)

    options = {"mode": "train", "overrides": {"num_hidden_layers": 1}}
    short, long = (tracer.trace("llama-3.1-8b", length, **options) for length in (2048, 131072))
    assert says_so(long.on("h100")) and not says_so(long.on("a100")) and not says_so(short.on("h100", tuned=True))

    line = "llama-3.1-8b --set num_hidden_layers=1 --seq-len 128k --mode train --attention-slowdown 0.7"
    assert main(f"{line} --device h100 --format json".split()) == 0
    cudnn = long.on(Device.like("h100", attention_slowdown=0.7))
    printed = json.loads(capsys.readouterr().out)["estimate"]
    assert printed["seconds"] == cudnn.seconds < long.on("h100").seconds and printed["attention_slowdown"] == 0.7
    assert not says_so(cudnn)
    assert main(line.split()) != 0
    assert "--attention-slowdown needs a device" in capsys.readouterr().err


@pytest.mark.parametrize("family", ["llama", "mixtral"])  # tensor parallelism leaves Mixtral's experts whole
@pytest.mark.parametrize("parallel", [Parallel(fsdp=8), Parallel(dp=2, fsdp=2, tp=2, zero=1)])
def test_utilisation_and_budget_are_of_the_whole_job(family, parallel):
    config = small_config(family, hidden_size=2048, intermediate_size=4096, vocab_size=96, num_hidden_layers=1)
    options = {"mode": "train", "batch_size": 3, "grad_accum": 5}
    alone, e = tracer.trace(config, 64, **options), tracer.trace(config, 64, parallel=parallel, **options).on("h100")
    assert e.tokens_per_second == pytest.approx(parallel.replicas * 3 * 5 * 64 / e.seconds)
    passes = alone.flops - alone.by("phase")["optimizer"].flops
    assert e.mfu(0.5) == pytest.approx(parallel.replicas * passes / (8 * 989e12 * 0.5), rel=0.01)
    budget = e.budget(1e9)
    assert budget.flops == pytest.approx(1e9 * passes / alone.tokens, rel=0.01)
    assert budget.rule_flops == pytest.approx(6 * alone.params * 1e9)
    assert budget.seconds == pytest.approx(1e9 / e.tokens_per_second)


def test_the_commands_flags_give_the_layout(capsys):
    line = "llama-3.2-1b --set num_hidden_layers=1 --seq-len 64 --mode train --device h100 --format json"
    assert main(f"{line} --dp 3 --fsdp 4 --tp 2 --zero 2".split()) == 0
    printed = json.loads(capsys.readouterr().out)["estimate"]
    options = {"mode": "train", "overrides": {"num_hidden_layers": 1}, "parallel": Parallel(3, 4, 2, 2)}
    e = tracer.trace("llama-3.2-1b", 64, **options).on("h100")
    assert (printed["devices"], printed["global_batch"]) == (24, 12)
    assert (printed["seconds"], printed["bytes_per_device"]) == (e.seconds, e.bytes_per_device)


def test_an_estimate_says_how_much_hangs_on_the_kind_of_network():
    t = step(64, Parallel(fsdp=64))
    cloud, dedicated = t.on("h100"), t.on(Device.like("h100", network="dedicated"))
    assert f"dedicated, a step's time changes by {dedicated.seconds / cloud.seconds - 1:+.0%}" in cloud.assumptions[-1]
    assert "With --network cloud, a step's time changes by +" in dedicated.assumptions[-1]
    assert not any("network" in each for each in step(64, Parallel(fsdp=8)).on("h100").assumptions)


@pytest.mark.parametrize("devices, kind", [(128, "cloud"), (256, "dedicated")])
def test_the_default_network_follows_the_size_of_the_job(devices, kind):
    t = step(64, Parallel(fsdp=devices))
    assert t.on("h100").seconds == t.on(Device.like("h100", network=kind)).seconds
    assert f"on a {kind} network" in t.on("h100").assumptions[-1]


def test_the_command_takes_the_kind_of_network(capsys):
    step = ["gpt2", "--set", "n_layer=1", "--seq-len", "64", "--mode", "train", "--network", "dedicated"]
    assert main([*step, "--fsdp", "64", "--device", "h100", "--format", "json"]) == 0
    t = tracer.trace("gpt2", 64, mode="train", overrides={"n_layer": 1}, parallel=Parallel(fsdp=64))
    direct = t.on(Device.like("h100", network="dedicated"))
    printed = json.loads(capsys.readouterr().out)["estimate"]
    assert printed["seconds"] == direct.seconds < t.on("h100").seconds
    assert (printed["network"], t.on("h100").to_dict()["network"]) == ("dedicated", "cloud")
    assert main(step) != 0
    assert "--network needs a device" in capsys.readouterr().err
