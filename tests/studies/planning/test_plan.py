"""Plans, checked against direct traces of every layout."""

import csv
import io
import json
import shlex
from dataclasses import replace
from itertools import product
from math import inf

import pytest
import torch
from torch import nn

import tracer
from tests.support import meta, small_config
from tracer import Device, Parallel
from tracer.cli import main
from tracer.studies.planning import search
from tracer.studies.planning.trials import Trials

WIDTH, HIDDEN, DEPTH = 1024, 4096, 6
PARAMS = DEPTH * 2 * WIDTH * HIDDEN


class Stack(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = ((WIDTH, HIDDEN), (HIDDEN, WIDTH))
        self.blocks = nn.Sequential(
            *(nn.Sequential(*(nn.Linear(*size, bias=False, device="meta") for size in sizes)) for _ in range(DEPTH))
        )
        self.tp_plan = {"blocks.*.0": "colwise", "blocks.*.1": "rowwise"}

    def forward(self, x):
        return self.blocks(x)


def sequences(count):
    return meta(count, 2048, WIDTH)


def holding(nbytes, **changes):
    return Device.like("h100", memory_gb=nbytes / 1e9, **changes)


def assert_true_to_traces(found, model, seq_len=None, inputs=lambda _: None, **options):
    assert found.layouts
    for layout in found.layouts:
        t = tracer.trace(model, seq_len, inputs=inputs(layout.batch_size), **layout.options, **options)
        e = t.on(found.device, tuned=found.tuned)
        assert (e.global_batch, e.devices, e.fits) == (found.global_batch, found.devices, True)
        shown = (layout.seconds, layout.tokens_per_second, layout.mfu, layout.bytes_per_device)
        assert shown == pytest.approx((e.seconds, e.tokens_per_second, e.mfu(e.seconds), e.bytes_per_device), rel=0.01)


def every_layout(devices, batch, layers):
    """With the limits that the manual gives: whole rounds of micro-batches, and one group that shares its state."""
    sizes = [size for size in (1, 2, 4, 8, 16) if size <= batch]
    for tp, pp, zero, stages, size in product(sizes, sizes, (0, 1, 2, 3), (1, 2, 3), sizes):
        replicas = devices // (tp * pp)
        count = replicas and batch // (replicas * size)
        if count >= pp and pp * stages <= layers and (pp > 1 or stages == 1) and (replicas > 1 or not zero):
            sharing = {"fsdp": replicas, "zero": zero} if zero else {"dp": replicas}
            yield Parallel(tp=tp, pp=pp, virtual_stages=stages, **sharing), size, count


def test_the_search_finds_what_tracing_every_layout_does():
    model, device, times = Stack(), holding(16 * PARAMS), {}
    for (parallel, size, count), recompute in product(every_layout(2, 4, DEPTH), (False, "selective", True)):
        step = {"parallel": parallel, "recompute": recompute, "grad_accum": count}
        e = tracer.trace(model, inputs=sequences(size), mode="train", **step).on(device)
        way = parallel.tp, parallel.pp, recompute, parallel.zero * (parallel.fsdp > 1)
        times[way] = min(e.seconds if e.fits else inf, times.get(way, inf))
    fastest = sorted(times.values())
    assert fastest[4] < inf == fastest[-1]  # memory rules some out
    found = tracer.plan(model, global_batch=4, device=device, devices=2, inputs=sequences, top=4)
    assert [layout.seconds for layout in found.layouts] == pytest.approx(fastest[:4], rel=0.01)
    assert len(model.blocks) == DEPTH


@pytest.mark.parametrize(
    ("family", "options", "axis"),
    [
        ("llama", {"dtype": "float32", "autocast": "bfloat16"}, "cp"),
        ("mixtral", {}, "ep"),
    ],
)
def test_figures_are_those_of_direct_traces(family, options, axis):
    sizes = {"num_hidden_layers": 6, "hidden_size": 2048, "intermediate_size": 6144, "head_dim": 256, "vocab_size": 96}
    config, length = small_config(family, **sizes), 32_768 if axis == "cp" else 1024
    job = {"global_batch": 2 if axis == "cp" else 32, "device": Device.like("h100", node_size=2), "devices": 4}
    found = tracer.plan(config, length, top=2, tuned=not options, recompute=False, **job, **options)
    assert any(getattr(layout.parallel, axis) > 1 for layout in found.layouts)
    assert_true_to_traces(found, config, length, **options)
    assert set(tracer.trace(config, length, mode="train", **options).assumptions) <= set(found.assumptions)


def test_rows_of_a_tuned_encoder_decoder_are_those_of_direct_traces():
    config, job = small_config("t5", num_decoder_layers=8), {"global_batch": 1, "devices": 1}
    found = tracer.plan(config, 512, device="h100", tuned=True, top=1, recompute=True, **job)
    assert_true_to_traces(found, config, 512)


@pytest.fixture
def no_spare_effort(monkeypatch):
    """As when each trace is long, so that the forecasts decide."""
    for effort in ("TABLE_EFFORT", "WINNER_EFFORT"):
        monkeypatch.setattr(search, effort, 0)


def test_a_plan_sees_that_cp_skips_the_pairs_of_a_dense_mask(no_spare_effort):
    config = small_config("mistral", num_hidden_layers=1, sliding_window=256, hidden_size=512, head_dim=128)
    device = Device.like("h100", node_size=1)  # which rules tp out
    found = tracer.plan(config, 32_768, global_batch=2, device=device, devices=2, top=1, recompute=False)
    replicas = tracer.trace(config, 32_768, mode="train", parallel=Parallel(dp=2)).on(device)
    assert found.best.parallel.cp == 2 and found.best.seconds < replicas.seconds / 2
    assert "flex_attention" in str(found) and "flex_attention" in str(replicas)


def test_a_row_that_is_far_slower_than_its_forecast_gives_way(monkeypatch, no_spare_effort):
    layout = Trials.layout

    def with_slow_tp(trials, choice):
        found = layout(trials, choice)
        return replace(found, seconds=100.0) if choice.split.tp > 1 else found

    monkeypatch.setattr(Trials, "layout", with_slow_tp)
    device = Device.like("h100", scale_up_gb_s=1e6)
    found = tracer.plan(Stack(), global_batch=2, device=device, devices=2, inputs=sequences, top=3, recompute=False)
    assert [each.parallel.tp for each in found.layouts] == [1, 1, 1]


def test_few_layouts_of_a_huge_cluster_are_traced():
    found = tracer.plan(Stack(), global_batch=2**18, device="h100", devices=2**16, inputs=sequences, top=1)
    assert found.traced < 40 < found.ranked / 10


def test_a_model_that_needs_all_its_layers():
    model = Stack()
    model.forward = lambda x: model.blocks[DEPTH - 1](model.blocks(x))
    found = tracer.plan(model, global_batch=4, device="h100", devices=2, inputs=sequences, top=2)
    assert_true_to_traces(found, model, inputs=sequences)


def test_batch_normalisation_gets_two_samples_or_more():
    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    found = tracer.plan(model, global_batch=4, device="h100", devices=2, inputs=lambda n: meta(n, 8), top=1)
    assert found.best.batch_size == 2


@pytest.mark.parametrize("bytes_per_param", [9, 20])
def test_the_fewest_devices_work_and_half_as_many_do_not(bytes_per_param):
    model = Stack()
    job = {"global_batch": 8, "device": holding(bytes_per_param * PARAMS), "inputs": sequences, "top": 1}
    job |= {"recompute": True}
    found = tracer.plan(model, **job)
    assert found.devices == found.devices_needed >= 16 / bytes_per_param  # weights, gradients and two moments
    assert_true_to_traces(found, model, inputs=sequences)
    if found.devices > 1:
        fewer = tracer.plan(model, devices=found.devices // 2, **job)
        assert (fewer.layouts, fewer.devices_needed) == ([], found.devices)
        assert f"The fewest that work are {found.devices}." in str(fewer)


def test_a_batch_that_does_not_divide_gets_the_nearest_jobs_that_work():
    job = {"device": "h100", "inputs": sequences, "top": 1, "recompute": False}
    found = tracer.plan(Stack(), global_batch=64, devices=56, **job)  # 7 ranks are more than the layers
    assert (found.layouts, found.even) == ([], (32, 63))  # 63 among 7 replicas of tp=8
    assert "Take 32 devices, or a global batch of 63." in " ".join(str(found).split())
    assert tracer.plan(Stack(), global_batch=63, devices=56, **job).best


def test_what_a_plan_says_beside_its_table():
    config = small_config("llama", num_hidden_layers=1, attn_implementation="eager")
    found = tracer.plan(config, 8, global_batch=2, device="h100", devices=1, top=2)
    assert "(16 tokens)" in str(found) and "writes attention out" in str(found) and "Tight" not in str(found)
    memory = found.device.memory
    full = replace(found.layouts[0], bytes_per_device=memory - 10**9, is_tight=True, seconds=119)
    left_out = {"tp=5": "Not by tp=5.", "tp=3": "Not by tp=3.", "tp=3 ep": "Not by tp=3.", "ep": "It keeps a step."}
    shown = " ".join(str(replace(found, layouts=[full, replace(found.best, seconds=121)], left_out=left_out)).split())
    assert "119 s" in shown and "121 s" in shown
    assert "The fastest leaves 1 GB" in shown and "or take row 2: --mode train" in shown
    assert "Left out ep: It keeps a step. Left out tp=3, tp=5: Not by such a tp. Not tried" in shown


def test_a_step_that_no_cluster_holds():
    found = tracer.plan(Stack(), global_batch=2, device=holding(10**6), inputs=sequences)
    assert (found.devices, found.devices_needed, found.best) == (None, None, None)
    assert "no layout works on any number" in str(found)


def test_a_fault_in_sharding_is_not_taken_for_a_lack_of_memory():
    found = tracer.plan(Stack(), global_batch=2, device=holding(12 * PARAMS, scale_up_gb_s=None), inputs=sequences)
    assert found.devices is None
    assert "No interconnect rate" in " ".join(found.left_out.values())


def test_layouts_that_cannot_work_are_left_out_with_the_reason():
    config = small_config("llama", num_hidden_layers=1)
    found = tracer.plan(config, 7, global_batch=4, device="h100", devices=8, top=2, recompute=False)
    assert {layout.parallel.tp for layout in found.layouts} <= {2, 4}
    assert found.left_out.keys() == {"tp=1", "tp=8"}
    assert "4 does not divide among 8 replicas" in found.left_out["tp=1"]
    assert "heads" in found.left_out["tp=8"]
    assert "Not tried" in str(found) and "offloading" in found.untried


def test_a_fault_that_only_some_layouts_meet_is_named_by_what_they_share():
    model = Stack()
    model.forward = lambda x: model.blocks(model.blocks(x))  # no pipeline can run a layer twice
    found = tracer.plan(model, global_batch=4, device="h100", devices=2, inputs=sequences, top=20, recompute=False)
    assert {layout.parallel.pp for layout in found.layouts} == {1}
    assert all(name.startswith("pp=2") and "runs again" in why for name, why in found.left_out.items())
    assert found.left_out


def test_a_quantized_checkpoint_is_planned_in_bfloat16():
    job = {"global_batch": 1, "device": "h100", "devices": 1, "top": 1, "recompute": False}
    one_layer = {"overrides": {"num_hidden_layers": 1}}
    found = tracer.plan("qwen2.5-7b-awq", 8, **job, **one_layer)
    assert found.best.options["dtype"] == "bfloat16"
    assert "asked for" not in str(found)
    assert_true_to_traces(found, "qwen2.5-7b-awq", 8, **one_layer)
    with pytest.raises(tracer.TraceError, match="cannot be trained"):
        tracer.plan(small_config("llama"), 8, dtype="int8", **job)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"global_batch": 0}, "global_batch is 0"),
        ({"devices": 2.5}, "devices must be a whole number"),
        ({"top": 10**6}, "top is 1,000,000"),
        ({"device": "h1000"}, "not in the catalogue"),
        ({"tuned": "yes"}, "tuned must be True or False"),
        ({"inputs": torch.zeros(2, WIDTH)}, "inputs= is a function"),
        ({"inputs": lambda _: sequences(3)}, "hold 3"),
        ({"inputs": lambda _: sequences(1)}, "hold 1"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(tracer.TraceError, match=message):
        tracer.plan(Stack(), **{"global_batch": 8, "device": "h100", "inputs": sequences} | change)


PLAN = "plan llama-3.2-1b --set num_hidden_layers=4 --seq-len 1k --global-batch 8 --device a100 --devices 2 --top 1"


def printed(capsys, line):
    assert main(shlex.split(line)) == 0
    return capsys.readouterr().out


def test_the_printed_command_reproduces_the_fastest_layout(capsys):
    found = json.loads(printed(capsys, f"{PLAN} --tuned --dtype fp32 --autocast bf16 --format json"))
    again = json.loads(printed(capsys, found["command"].removeprefix("tracer ") + " --format json"))["estimate"]
    assert (again["global_batch"], again["devices"]) == (8, 2)
    for figure in ("seconds", "tokens_per_second", "bytes_per_device"):
        assert again[figure] == pytest.approx(found["layouts"][0][figure], rel=0.01)


def test_formats(capsys):
    line = "plan gpt2 --set n_layer=1 --seq-len 8 --global-batch 8 --device a100 --devices 1 --top 1 --format"
    (row,) = csv.DictReader(io.StringIO(printed(capsys, f"{line} csv")))
    assert int(row["dp"]) * int(row["fsdp"]) * int(row["batch_size"]) * int(row["grad_accum"]) == 8
    for name, mark in {
        "table": "Fastest: tracer",
        "markdown": "| ",
        "latex": r"\begin{tabular}",
        "html": "<table",
    }.items():
        assert mark in printed(capsys, f"{line} {name}")


@pytest.mark.parametrize(
    ("line", "status", "message"),
    [
        ("plan gpt2 --device h100", 2, "--global-batch"),
        ("plan gpt2 --global-batch 8", 2, "--device"),
        ("plan gpt2 --global-batch 8 --device h100 --tp 2", 2, "unrecognized"),
        ("plan gpt2 --global-batch 8 --device h1000", 1, "not in the catalogue"),
    ],
)
def test_bad_command_lines(capsys, line, status, message):
    assert main(line.split()) == status
    out, err = capsys.readouterr()
    assert not out and message in err
