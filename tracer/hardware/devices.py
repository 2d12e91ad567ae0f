"""Accelerators: the catalogue, the names that people call them by, and devices of the user's own."""

import re
import tomllib
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from difflib import SequenceMatcher
from functools import cache
from importlib.resources import files
from typing import Any

from tracer.errors import TraceError, near_names
from tracer.hardware.calibrations import TYPICAL, Calibration, NetworkConstants, calibrations, networks
from tracer.limits import MAX_DEVICES, checked_count, checked_positive

MOST_IN_A_CLOUD = 128  # devices of a job whose network is not named
PRECISIONS = {  # the short name of each, and torch's
    "fp64": "float64",
    "fp32": "float32",
    "tf32": "tf32",
    "bf16": "bfloat16",
    "fp16": "float16",
    "fp8": "float8",
    "fp4": "float4",
    "int8": "int8",
}
_REAL_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
CONTEXT_BYTES = 0.7e9  # the CUDA context and its libraries, as out-of-memory messages show them on large GPUs
CONTEXT_SHARE = 0.05  # the most that it takes of a small device
ALLOCATOR_SHARE = 0.02  # workspaces, and blocks that the allocator holds but cannot use
FRAGMENTED_SHARE = 0.12  # that the context and the default allocator take in most training steps, at the most
_CHANGED = " (changed)"
_NAMING_KEYS = ("words", "aliases", "reported")
_BRANDS = re.compile("nvidia|geforce|tesla|rtx|amd|instinct|google|tpu|intel|habana|gpu")
_VARIANT = re.compile(r"sxm|pcie|nvl|\d+gb")


def precision_of(dtype: object) -> str:
    """The catalogue's name for a dtype: "bf16" is "bfloat16", and torch.float8_e4m3fn is "float8".

    A complex dtype computes in that of its parts.
    """
    name = str(dtype).lower().removeprefix("torch.").partition("_")[0]
    return PRECISIONS.get(name) or _REAL_PARTS.get(name, name)


@dataclass(frozen=True)
class Device:
    """One accelerator, by the figures on its data sheet.

    >>> Device("mine", memory_gb=48, bandwidth_gb_s=1000, tflops={"bf16": 300, "fp32": 40}).peak("bfloat16")
    300000000000000.0
    """

    name: str
    _: KW_ONLY
    memory_gb: float
    bandwidth_gb_s: float
    tflops: Mapping[str, float] = field(hash=False)
    """Dense peaks by dtype, never the figures with sparsity."""
    visible_gib: float | None = None
    """torch's `total_memory`, in units of 2^30 bytes. If it is not known, `memory_gb` times 10^9 bytes is taken."""
    reserve_gb: float | None = None
    """What tensors cannot have of that. By default 0.7 GB for the context and 2% for the allocator."""
    architecture: str | None = None
    """Such as "sm90" or "gfx942". It tells which kernels torch has, and that `tflops` lists every dtype."""
    scale_up_gb_s: float | None = None
    """To the other devices of its node: one direction, summed over links."""
    switched: bool = True
    """Whether one peer can have all of that rate. If not, each has a link of its own."""
    node_size: int = 8
    network_gb_s: float = 50
    """To other nodes, per device and direction. This belongs to the cluster: 50 is a 400 Gb/s card each."""
    network: str | NetworkConstants | None = None
    """Its kind: "cloud", as AWS's EFA; or "dedicated", as InfiniBand or RoCE. By default, as `in_job` says."""
    host_link_gb_s: float | None = None
    """To the host's memory, in one direction. By default 16 PCIe lanes of its architecture's generation."""
    attention_slowdown: float = 1
    """How many times longer your fused attention's arithmetic takes than is predicted; below 1 if it is faster."""
    note: str = field(default="", repr=False)
    sources: tuple[str, ...] = field(default=(), repr=False)
    calibration: Calibration = field(default_factory=lambda: calibrations()[TYPICAL], repr=False)

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name.isprintable() or not self.name:
            raise TraceError(f"A device's name must be one line of text, not {self.name!r}. Pass one like 'my-gpu'.")
        checked_positive("memory_gb", self.memory_gb, "gigabytes, such as 80")
        checked_positive("bandwidth_gb_s", self.bandwidth_gb_s, "GB/s, such as 3350")
        checked_positive("network_gb_s", self.network_gb_s, "GB/s, such as 50")
        checked_positive("attention_slowdown", self.attention_slowdown, "a factor, such as 1.5")
        checked_count("node_size", self.node_size, MAX_DEVICES)
        if not isinstance(self.network, NetworkConstants) and self.network not in [None, *networks()]:
            raise TraceError(f"network is {self.network!r:.40}. Pass {' or '.join(map(repr, networks()))}.")
        if self.scale_up_gb_s is not None:
            checked_positive("scale_up_gb_s", self.scale_up_gb_s, "GB/s, such as 450")
        if self.host_link_gb_s is not None:
            checked_positive("host_link_gb_s", self.host_link_gb_s, "GB/s, such as 64")
        if self.visible_gib is not None:
            checked_positive("visible_gib", self.visible_gib, "torch's total_memory / 2**30, such as 79.18")
        if self.reserve_gb not in (None, 0):
            checked_positive("reserve_gb", self.reserve_gb, "gigabytes, such as 2, or 0")
        if self.reserve > self.visible_memory:
            raise TraceError(f"reserve_gb is {self.reserve_gb}, more than the device has. Pass gigabytes, such as 2.")
        if not isinstance(self.architecture, str | None):
            raise TraceError(f"architecture must be text, not {self.architecture!r}. Pass one such as 'sm90'.")
        object.__setattr__(self, "tflops", _checked_peaks(self.tflops))

    @staticmethod
    def like(device: "str | Device", /, **changes: Any) -> "Device":
        """A known device with some figures changed. Peaks that `tflops` does not name stay.

        >>> Device.like("h100", memory_gb=96, tflops={"fp32": 494.5}).tflops["bfloat16"]
        989.0
        """
        known = find_device(device)
        names = [each.name for each in fields(Device)]
        if unknown := next((name for name in changes if name not in names), None):
            raise TraceError(f"A device has no {unknown!r}.{near_names(unknown, names)} See help(tracer.Device).")
        if "tflops" in changes:
            changes["tflops"] = {**known.tflops, **_checked_peaks(changes["tflops"])}
        if "memory_gb" in changes:
            changes.setdefault("visible_gib", None)
        return replace(known, **{"name": known.name.removesuffix(_CHANGED) + _CHANGED, **changes})

    @property
    def calibrated(self) -> bool:
        """Whether its kernel times were fitted to measurements of this very device."""
        fitted = catalogue().get(self.name.removesuffix(_CHANGED))
        if fitted is None or self.calibration.name != fitted.name:
            return False
        return (self.tflops, self.bandwidth_gb_s) == (fitted.tflops, fitted.bandwidth_gb_s)

    def in_job(self, devices: int) -> "Device":
        """With the kind of network that published jobs of that size are closest to, unless one was given."""
        return self if self.network else replace(self, network="cloud" if devices <= MOST_IN_A_CLOUD else "dedicated")

    @property
    def network_constants(self) -> NetworkConstants:
        return self.network if isinstance(self.network, NetworkConstants) else networks()[self.network or "cloud"]

    @property
    def visible_memory(self) -> int:
        """The bytes that torch sees."""
        return round(self.visible_gib * 2**30 if self.visible_gib else self.memory_gb * 1e9)

    @property
    def reserve(self) -> int:
        """The bytes that the context and the allocator take."""
        if self.reserve_gb is not None:
            return round(self.reserve_gb * 1e9)
        context = min(CONTEXT_BYTES, CONTEXT_SHARE * self.visible_memory)
        return round(context + ALLOCATOR_SHARE * self.visible_memory)

    @property
    def memory(self) -> int:
        """Bytes for tensors."""
        return self.visible_memory - self.reserve

    def is_tight(self, nbytes: int) -> bool:
        """Whether a training step fits only if the allocator wastes little."""
        return (1 - FRAGMENTED_SHARE) * self.visible_memory < nbytes <= self.memory

    @property
    def bandwidth(self) -> float:
        """Bytes per second."""
        return self.bandwidth_gb_s * 1e9

    def precision(self, dtype: object) -> str:
        """What it computes in when asked for `dtype`. Without TF32, that work stays in float32."""
        precision = precision_of(dtype)
        return "float32" if precision == "tf32" and precision not in self.tflops else precision

    def peak(self, dtype: object = None) -> float:
        """Dense FLOP/s in `dtype`; by default in 16 bits."""
        if dtype is None:
            dtype = "bfloat16" if "bfloat16" in self.tflops else "float16"
        precision = self.precision(dtype)
        if precision in self.tflops:
            return self.tflops[precision] * 1e12
        is_lacking = self.architecture and precision in PRECISIONS.values()
        cause = f": its architecture, {self.architecture}, has no matrix units for that dtype" if is_lacking else ""
        raise TraceError(
            f"No {precision} peak is known for {self.name}{cause}. Use one of {', '.join(self.tflops)}, "
            f"or give the peak with tracer.Device.like(device, tflops={{{precision!r}: ...}})."
        )


def _checked_peaks(tflops: object) -> dict[str, float]:
    if not isinstance(tflops, Mapping) or not tflops:
        raise TraceError(f"tflops must map dtypes to dense TFLOP/s, not be {tflops!r}. Pass {{'bfloat16': 989}}.")
    for dtype in tflops:
        if precision_of(dtype) not in PRECISIONS.values():
            raise TraceError(f"tflops names the unknown dtype {dtype!r}. Use one of: {', '.join(PRECISIONS.values())}.")
    return {
        precision_of(dtype): checked_positive(f"tflops[{dtype!r}]", peak, "TFLOP/s, such as 989")
        for dtype, peak in tflops.items()
    }


@cache
def _entries() -> dict[str, dict[str, Any]]:
    return tomllib.loads(files(__package__).joinpath("devices.toml").read_text(encoding="utf-8"))


@cache
def catalogue() -> dict[str, Device]:
    """Every known device, by name."""
    fitted = calibrations()
    devices: dict[str, Device] = {}
    for name, entry in _entries().items():
        figures = {key: value for key, value in entry.items() if key not in ("like", *_NAMING_KEYS)}
        calibration = fitted[name if name in fitted else entry.get("calibration", TYPICAL)]
        figures |= {"name": name, "sources": tuple(entry["sources"]), "calibration": calibration}
        devices[name] = replace(devices[entry["like"]], **figures) if "like" in entry else Device(**figures)
    return devices


def _squashed(name: str) -> str:
    return _BRANDS.sub("", re.sub(r"[\s_-]", "", name.lower()))


def _spellings(name: str) -> str:
    """A pattern for a device's model, followed by any words that are true of it and by no others."""
    entry = _entries()[name]
    parts = name.split("_")
    models = ["".join(part for part in parts if not _VARIANT.fullmatch(part)), *entry.get("aliases", ())]
    words = [*filter(_VARIANT.fullmatch, parts), *entry.get("words", ()), f"{catalogue()[name].memory_gb}(g|gb|gib)"]
    return f"({'|'.join(map(_squashed, models))})({'|'.join(words)})*"


def _nearest_kin(device: str) -> str:
    """A sentence that offers devices of the same series, or those that a slip of one key would explain."""
    typed, near = _squashed(device), []
    for name in catalogue():
        model = _squashed("".join(part for part in name.split("_") if not _VARIANT.fullmatch(part)))
        likeness = SequenceMatcher(None, typed[: len(model) + 1], model).ratio()
        is_same_series = re.split(r"\d", typed)[0] == re.split(r"\d", model)[0]
        if likeness >= (0.6 if is_same_series else 0.8) or sorted(typed) == sorted(model):
            near.append((-likeness, name))
    return f" Did you mean {', '.join(name for _, name in sorted(near)[:4])}?" if near else ""


def find_device(device: str | Device) -> Device:
    """The catalogue's device of that name, however it is spelt.

    >>> find_device("NVIDIA A100-SXM4-40GB").name
    'a100_sxm_40gb'
    """
    if isinstance(device, Device):
        return device
    if not isinstance(device, str):
        raise TraceError(f"device must be a name or a tracer.Device, not {device!r}. Pass one such as 'h100'.")
    for name, entry in _entries().items():
        if device in entry.get("reported", ()):
            return catalogue()[name]
    typed = _squashed(device)
    for name, known in catalogue().items():
        if re.fullmatch(_spellings(name), typed):
            return known
    near = _nearest_kin(device[:100])
    raise TraceError(
        f"The device {device[:100]!r} is not in the catalogue.{near} "
        "`tracer list` shows all of them, and tracer.Device defines another."
    )
