import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import tracer
from tracer.errors import TraceError
from tracer.hardware.devices import Device, catalogue, find_device


@pytest.mark.parametrize(
    "typed, name",
    [
        ("H100", "h100_sxm"),
        ("h100-sxm", "h100_sxm"),
        ("H100 SXM5 80GB", "h100_sxm"),
        ("NVIDIA H100 80GB HBM3", "h100_sxm"),
        ("NVIDIA H100 PCIe", "h100_pcie"),
        ("NVIDIA H100 NVL", "h100_nvl"),
        ("NVIDIA H200", "h200_sxm"),
        ("NVIDIA H20", "h20"),
        ("A100", "a100_sxm_80gb"),
        ("a100-40g", "a100_sxm_40gb"),
        ("NVIDIA A100-SXM4-80GB", "a100_sxm_80gb"),
        ("NVIDIA A100-PCIE-40GB", "a100_pcie_40gb"),
        ("NVIDIA A100 80GB PCIe", "a100_pcie_80gb"),
        ("NVIDIA A10", "a10"),
        ("NVIDIA A10G", "a10g"),
        ("NVIDIA GeForce RTX 4090", "rtx_4090"),
        ("4090", "rtx_4090"),
        ("Tesla T4", "t4"),
        ("Tesla V100-SXM2-16GB", "v100_sxm_16gb"),
        ("NVIDIA B200", "b200_sxm"),
        ("NVIDIA GB200", "gb200"),
        ("AMD Instinct MI300X", "mi300x"),
        ("AMD Instinct MI300X VF", "mi300x"),
        ("AMD Instinct MI300A", "mi300a"),
        ("AMD Instinct MI350X", "mi350x"),
        ("AMD Instinct MI210", "mi210"),
        ("AMD Instinct MI250X", "mi250x_gcd"),
        ("NVIDIA B300 SXM6 AC", "b300_sxm"),
        ("NVIDIA GB300", "gb300"),
        ("NVIDIA GH200 480GB", "gh200_96gb"),
        ("NVIDIA GH200 144G HBM3e", "gh200_144gb"),
        ("NVIDIA H200 NVL", "h200_nvl"),
        ("NVIDIA H800", "h800_sxm"),
        ("NVIDIA A800-SXM4-80GB", "a800_sxm_80gb"),
        ("NVIDIA A800 80GB PCIe", "a800_pcie_80gb"),
        ("NVIDIA A30", "a30"),
        ("NVIDIA A40", "a40"),
        ("NVIDIA L40", "l40"),
        ("NVIDIA RTX A6000", "rtx_a6000"),
        ("NVIDIA RTX 6000 Ada Generation", "rtx_6000_ada"),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "rtx_pro_6000"),
        ("NVIDIA RTX PRO 6000 Blackwell Workstation Edition", "rtx_pro_6000_ws"),
        ("NVIDIA RTX PRO 6000 Blackwell Max-Q Workstation Edition", "rtx_pro_6000_max_q"),
        ("NVIDIA GeForce RTX 5080", "rtx_5080"),
        ("Tesla V100S-PCIE-32GB", "v100s_pcie_32gb"),
        ("TPU v5 lite", "tpu_v5e"),
        ("Gaudi 2", "gaudi2"),
    ],
)
def test_names_match_as_people_type_them(typed, name):
    assert find_device(typed).name == name


@pytest.mark.parametrize(
    "typed",
    [
        *("RTX 4090 D", "A100X", "H100 96GB", "RTX 3090 Ti", "Quadro RTX 6000", "RTX 6000"),
        *("NVIDIA GeForce RTX 4090 Laptop GPU", "NVIDIA H100 80GB HBM3 MIG 1g.10gb"),
        *("H100 SXM PCIe", "2x H100", "RTX A1000", "TPU v5", "NVIDIA", ""),
    ],
)
def test_a_neighbour_is_never_taken(typed):
    with pytest.raises(TraceError, match="not in the catalogue"):
        find_device(typed)


def test_an_unknown_name_lists_near_ones():
    with pytest.raises(TraceError, match="Did you mean rtx_4090"):
        find_device("NVIDIA GeForce RTX 4090 D")


@given(st.sampled_from(sorted(catalogue())), st.sampled_from(["_", "-", " ", ""]), st.booleans())
def test_every_device_is_found_by_its_own_name(name, separator, upper):
    typed = name.replace("_", separator)
    assert find_device(typed.upper() if upper else typed).name == name


def test_peaks_are_dense_and_per_dtype():
    h100 = find_device("h100")
    peaks = [h100.peak(dtype) for dtype in (None, torch.float32, "bf16", torch.float8_e4m3fn)]
    assert peaks == [989e12, 67e12, 989e12, 1979e12]
    assert find_device("v100").peak() == 125e12
    with pytest.raises(TraceError, match=r"No bfloat16 peak is known for v100.*sm70, has no matrix units"):
        find_device("v100").peak("bfloat16")


@pytest.mark.parametrize("device", [each for each in catalogue().values() if each.architecture], ids=lambda d: d.name)
def test_a_gpu_has_every_dtype_of_its_generation_and_a_link(device):
    assert device.peak(torch.complex128) == device.peak("fp64") <= device.peak("float16")
    assert device.peak(torch.complex64) == device.peak("float32") <= device.peak("tf32") < device.peak("float16")
    assert ("bfloat16" in device.tflops) == (device.architecture not in ("sm70", "sm75"))
    assert ("float8" in device.tflops) == (device.architecture not in ("sm70", "sm75", "sm80", "sm86", "gfx90a"))
    assert device.scale_up_gb_s
    assert 0.9 * device.memory_gb * 2**30 < device.visible_memory < device.memory_gb * 2**30


@pytest.mark.parametrize("name, gib", [("t4", 14.56), ("l4", 21.96), ("l40s", 44.53)])
def test_tensors_get_what_torch_sees_less_a_reserve(name, gib):
    assert find_device(name).memory == pytest.approx(0.98 * gib * 2**30 - 0.7e9)


def test_the_memory_of_a_device_of_your_own():
    assert Device.like("h100", memory_gb=96).memory == 0.98 * 96e9 - 0.7e9
    assert Device.like("h100", visible_gib=40, reserve_gb=0).memory == 40 * 2**30


def test_a_gaudi_has_21_ports_in_its_node_and_3_out_of_it():
    gaudi, port = find_device("gaudi2"), 100 / 8
    assert (gaudi.scale_up_gb_s, gaudi.network_gb_s, gaudi.switched) == (21 * port, 3 * port, False)


def test_only_measured_devices_are_calibrated():
    calibrated = {name for name, device in catalogue().items() if device.calibrated}
    data_centre = {"a100_sxm_80gb", "h100_sxm", "h200_sxm", "b200_sxm", "l40s", "rtx_pro_6000"}
    assert calibrated == data_centre | {"rtx_4090", "rtx_5090"}
    assert not Device("h100_sxm", memory_gb=80, bandwidth_gb_s=1, tflops={"bf16": 1}).calibrated
    assert not Device.like("h100", bandwidth_gb_s=2400).calibrated
    assert Device.like(Device.like("h100", reserve_gb=8), network="cloud").calibrated  # its kernels are the same
    assert all(device.sources for device in catalogue().values())


@pytest.mark.parametrize(
    "change",
    [
        {"memory_gb": 0},
        {"bandwidth_gb_s": float("nan")},
        {"bandwidth_gb_s": "fast"},
        {"tflops": 300},
        {"tflops": {"bf17": 300}},
        {"tflops": {"bf16": -1}},
        {"node_size": 0},
        {"visible_gib": "80"},
        {"reserve_gb": -1},
        {"reserve_gb": 49},
        {"architecture": 90},
        {"scale_up_gb_s": float("inf")},
    ],
)
def test_bad_figures_are_named(change):
    with pytest.raises(TraceError, match=next(iter(change))):
        Device("mine", **{"memory_gb": 48, "bandwidth_gb_s": 1000, "tflops": {"bf16": 300}, **change})


@pytest.mark.parametrize(
    ("typed", "offer"),
    [
        ("RTX 3060", " Did you mean rtx_3090?"),
        ("mi300", " Did you mean mi300a, mi300x"),
        ("Apple M3", " `tracer list`"),
    ],
)
def test_only_kin_are_offered(typed, offer):
    with pytest.raises(TraceError) as raised:
        find_device(typed)
    assert f"catalogue.{offer}" in str(raised.value)


def test_offloading_takes_the_host_link_of_the_device():
    t = tracer.trace("gpt2", 64, mode="train", offload="optimizer", overrides={"n_layer": 1})
    fast, slow = (t.on(tracer.Device.like("h100", host_link_gb_s=rate)).by("op")["to_device"] for rate in (40, 10))
    assert slow.seconds - fast.seconds == pytest.approx(fast.bytes / 0.8 * (1 / 10e9 - 1 / 40e9))


def test_a_misspelt_figure_is_named():
    with pytest.raises(TraceError, match=r"no 'netwrk'\. Did you mean network"):
        Device.like("h100", netwrk="cloud")
