"""Scaling over resolution and frames, and the options that set them."""

import json

import pytest
from torch import nn

import tracer
from tracer.cli import main

VIT = {"overrides": {"num_hidden_layers": 1}}
WIDTH, PATCH = 768, 16


@pytest.fixture(scope="module")
def vit():
    return tracer.scaling("vit-base", over="resolution", **VIT)


@pytest.mark.parametrize("size, patches", [(112, 7 * 7), ((64, 320), 4 * 20)])
def test_attention_grows_with_the_square_of_the_patches(vit, size, patches):
    cost = vit.at(size)
    assert cost.attention == 4 * WIDTH * (patches + 1) ** 2
    assert cost.flops == tracer.trace("vit-base", resolution=size, **VIT).flops


def test_the_table_lies_around_the_models_own_size(vit):
    assert [row["resolution"] for row in vit.table().rows()] == [f"{side} x {side}" for side in (112, 224, 448, 896)]


def test_frames_vary_at_a_fixed_resolution():
    s = tracer.scaling(nn.Conv3d(3, 5, 3, padding=1), over="frames", resolution=(6, 7), frames=8, batch_size=2)
    assert [row["macs_per_sample"] for row in s.table().rows()] == [n * 6 * 7 * 5 * 3 * 27 for n in (4, 8, 16, 32)]
    assert "FLOPs go as frames to the power 1.00" in str(s)


def test_a_size_that_fails_keeps_its_row_and_gives_the_reason():
    s = tracer.scaling(nn.Conv2d(3, 5, 7), over="resolution", resolution=8)
    assert [row["flops"] is None for row in s.table().rows()] == [True, False, False, False]
    assert "input size per channel" in " ".join(str(s).split())
    with pytest.raises(tracer.TraceError):
        s.at(4)


def test_the_command(capsys):
    options = ["--set", "num_hidden_layers=1", "--over", "resolution", "--sizes", "32", "32x48", "--format", "json"]
    assert main(["scaling", "vit-base", *options]) == 0
    rows = json.loads(capsys.readouterr().out)["sizes"]
    assert [row["attention"] for row in rows] == [4 * WIDTH * tokens**2 for tokens in (5, 7)]


@pytest.mark.parametrize(
    "options, message",
    [
        ({"over": "resolutoin"}, "resolution"),
        ({"over": "frames", "resolution": 8}, "no frames to vary"),
        ({"over": "resolution", "inputs": print}, "takes no inputs"),
        ({"resolution": 8}, "over='resolution'"),
        ({"resolution": (1, 2, 3)}, "one side or two"),
        ({"over": "resolution", "resolution": 0}, "out of range"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(tracer.TraceError, match=message):
        tracer.scaling(nn.Conv2d(3, 5, 1), **options)


def test_a_plan_takes_a_resolution():
    plan = tracer.plan(nn.Conv2d(3, 5, 1), resolution=(6, 7), global_batch=1, device="h100", top=1)
    assert plan.ledger.total.matmul_flops == 2 * 2 * 6 * 7 * 3 * 5  # the product, and its weight's gradient
