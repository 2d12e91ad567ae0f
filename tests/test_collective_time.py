import pytest
from hypothesis import given
from hypothesis import strategies as st

from tracer.analysis.ledger import Kernel, Row, Transfer
from tracer.costs.cost import Cost
from tracer.errors import TraceError
from tracer.hardware.calibration import CollectiveConstants
from tracer.hardware.collectives import exposed_seconds, transfer_seconds
from tracer.hardware.devices import find_device

H100 = find_device("h100")
IDEAL = CollectiveConstants(floor_us=0, hop_us=0, bandwidth=1, ramp_us=0)
GB = 10**9


def alone(transfer, device=H100):
    return transfer_seconds(transfer, device, device.calibration.collective)


def row(group, calls, phase="backward"):
    transfer = Transfer("all_reduce", GB, group, 8, 1)
    return Row("", Kernel("all_reduce", "collective", phase, Cost(), "bfloat16", "", "", transfer), calls)


@pytest.mark.parametrize(
    "device, name, size, nbytes, microseconds",  # nccl-tests, as published in ai-dynamo/aiconfigurator
    [
        ("h100", "all_gather", 8, 2**29, 1402),
        ("h100", "all_reduce", 2, 2**29, 1686),
        ("h100", "all_reduce", 8, 2**13, 16),
        ("a100", "reduce_scatter", 4, 2**25, 166),
        ("a100", "all_reduce", 8, 2**27, 1169),
    ],
)
def test_times_are_near_measured_ones(device, name, size, nbytes, microseconds):
    assert alone(Transfer(name, nbytes, "tp", size, 1), find_device(device)) == pytest.approx(microseconds / 1e6, 0.2)


@pytest.mark.parametrize(
    "size, stride, rate",
    [(8, 1, 450 * GB), (16, 1, 8 * 50 * GB), (16, 8, 50 * GB), (4, 2, 450 * GB), (16, 2, 4 * 50 * GB)],
)
def test_a_ring_runs_at_its_slowest_link(size, stride, rate):
    seconds = transfer_seconds(Transfer("all_gather", 100 * GB, "fsdp", size, stride), H100, IDEAL)
    assert seconds == pytest.approx(100 * GB * (size - 1) / size / rate, rel=1e-3)


def test_two_peers_without_a_switch_have_one_link_of_seven():
    seconds = transfer_seconds(Transfer("all_reduce", GB, "tp", 2, 1), find_device("mi300x"), IDEAL)
    assert seconds == pytest.approx(7 / 448)


def test_an_unknown_interconnect_is_an_error():
    with pytest.raises(TraceError, match="scale_up_gb_s"):
        alone(Transfer("all_reduce", GB, "tp", 2, 1), find_device("t4"))


def test_computation_hides_data_parallel_traffic_only():
    sharded, split, late = row("fsdp", 10), row("tp", 10), row("fsdp", 10, "optimizer")
    each = alone(sharded.kernel.geometry)
    assert exposed_seconds([sharded], 100 * each, 1, H100)[sharded] == pytest.approx(each)
    assert exposed_seconds([sharded], 4 * each, 1, H100)[sharded] == pytest.approx(6 * each)
    assert exposed_seconds([split], 100 * each, 1, H100)[split] == pytest.approx(10 * each)
    assert exposed_seconds([late], 100 * each, 1, H100)[late] == pytest.approx(10 * each)


def test_replicas_reduce_gradients_beside_the_last_micro_batch_only():
    once = row("dp", 10)
    each = alone(once.kernel.geometry)
    assert exposed_seconds([once], 16 * each, 4, H100)[once] == pytest.approx((10 - 16 / 4) * each)


@given(st.sampled_from(["dp", "fsdp", "tp"]), st.integers(1, 99), st.floats(0, 1), st.integers(1, 8))
def test_overlap_hides_no_more_than_there_is(group, calls, busy, grad_accum):
    collective = row(group, calls)
    total = calls * alone(collective.kernel.geometry)
    assert total - busy - 1e-9 <= exposed_seconds([collective], busy, grad_accum, H100)[collective] <= total + 1e-9
