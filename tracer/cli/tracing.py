"""The options that say what to trace, and the way from them to a trace."""

from argparse import Action, ArgumentError, ArgumentParser, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from tracer import limits
from tracer.cli import quantities
from tracer.cli.process import tell, working
from tracer.errors import TraceError
from tracer.graph.mesh import CP_EXCHANGES, STRATEGY_HELP, Parallel
from tracer.graph.recipe import MODES, OPTIONS
from tracer.hardware.calibrations import networks
from tracer.report.text.flags import flag as flag

if TYPE_CHECKING:
    from tracer.api.result import Trace
    from tracer.hardware.devices import Device

MODEL_HELP = "a preset (see `tracer list`), a config.json or its folder, a hub id, file.py:factory or module:factory"
RECIPE_OPTIONS = ("autocast", "optimizer", *OPTIONS)
TRAINING_OPTIONS = ("optimizer", "grad_accum", *(name for name, each in OPTIONS.items() if each.modes == ("train",)))
STEP_OPTIONS = ("batch_size", "mode", "grad_accum", *RECIPE_OPTIONS)
MEDIA_OPTIONS = ("resolution", "frames", "images")
DEVICE_OPTIONS = ("network", "attention_slowdown")
LAYOUT_OPTIONS = tuple(each.name for each in fields(Parallel))
ALL_OPTIONS = ("seq_len", "dtype", "set", "input", *MEDIA_OPTIONS, *STEP_OPTIONS, *LAYOUT_OPTIONS)

Result = TypeVar("Result")

length = quantities.count_up_to(limits.MAX_SEQ_LEN)
device_count = quantities.count_up_to(limits.MAX_DEVICES)


class _OneChoice(Action):
    """Stores its constant, unless another flag has stored another."""

    def __call__(self, parser: ArgumentParser, namespace: Namespace, *_: Any, **__: Any) -> None:
        if getattr(namespace, self.dest) not in (None, self.const):
            raise ArgumentError(None, "--recompute and --selective-recompute are two ways to checkpoint. Keep one.")
        setattr(namespace, self.dest, self.const)


def given(args: Namespace, *options: str) -> dict[str, Any]:
    """Those of `options` that are on the command line. None has a default here, so Python's defaults hold."""
    return {option: value for option in options if (value := getattr(args, option, None)) is not None}


def add_device_options(add: Callable[..., Any]) -> None:
    add("--network", choices=networks(), help="between nodes: as AWS's EFA, or InfiniBand (default: by the job's size)")
    add("--attention-slowdown", type=quantities.factor, metavar="X", help="your attention kernel's time, as a factor")


def device(args: Namespace) -> "Device | None":
    from tracer.hardware.devices import find_device

    return None if args.device is None else replace(find_device(args.device), **given(args, *DEVICE_OPTIONS))


def add_model_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the model").add_argument
    add("--dtype", metavar="D", help="how weights are stored (default: the config's, else bfloat16)")
    add(
        "--set",
        action="append",
        type=quantities.override,
        metavar="FIELD=VALUE",
        help="change a field of the config; may be repeated",
    )
    add("--trust-remote-code", action="store_true", help="run the model code that a config names")


def add_input_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the inputs (default: the model's own)").add_argument
    add(
        "--input",
        action="append",
        type=quantities.shaped_input,
        metavar="[NAME=]SHAPE[:DTYPE]",
        help="an argument of forward, such as 8x3x224x224; may be repeated",
    )
    add_media_options(add)


def add_media_options(add: Callable[..., Any]) -> None:
    add("--resolution", type=quantities.resolution, metavar="HxW", help="of images or clips, in pixels: 512, 480x832")
    add("--frames", type=length, metavar="N", help="of each clip")
    images = quantities.count_up_to(limits.MAX_IMAGES)
    add("--images", type=images, metavar="N", help="in a vision-language model's prompt")


def add_recipe_options(add: Callable[..., Any]) -> None:
    add("--autocast", metavar="D", help="the compute dtype, such as bf16 over fp32 weights")
    add("--optimizer", metavar="NAME", help="adamw (default), adamw8bit, muon, sgd or none")
    for name, option in OPTIONS.items():
        if name != "recompute":
            add(
                flag(name),
                action=option.action,
                type=length if option.counts_tokens else option.parse,
                metavar=option.metavar,
                help=option.help,
            )
    add("--recompute", action=_OneChoice, nargs=0, const=True, help=OPTIONS["recompute"].help)
    add(
        "--selective-recompute",
        action=_OneChoice,
        nargs=0,
        const="selective",
        dest="recompute",
        help="the same, but keep the results of products and attention",
    )


def add_step_options(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("the step").add_argument
    add("--mode", choices=MODES, help="default: forward, or train given a training option")
    add("--batch-size", type=quantities.count_up_to(limits.MAX_BATCH_SIZE), metavar="N", help="of one replica")
    add_recipe_options(add)
    add("--grad-accum", type=quantities.count_up_to(limits.MAX_GRAD_ACCUM), metavar="N", help="micro-batches a step")
    add = parser.add_argument_group("sharding (figures are then per device)").add_argument
    for strategy, words in STRATEGY_HELP.items():
        add(flag(strategy), type=device_count, metavar="N", help=words)
    add("--zero", type=int, choices=(1, 2, 3), help="the ZeRO stage of --fsdp and --cp (default: 3)")
    stages = quantities.count_up_to(limits.MAX_LAYERS)
    add("--virtual-stages", type=stages, metavar="N", help="runs of layers on each pipeline rank, interleaved")
    add("--layers-per-stage", type=quantities.layer_counts, metavar="N,N,...", help="default: as even as can be")
    add("--sequence-parallel", action=BooleanOptionalAction, help="--tp splits norms, embedding and loss (default)")
    add("--cp-exchange", choices=CP_EXCHANGES, help="keys and values in a ring (default), or heads by all-to-all")


def step_options(args: Namespace) -> dict[str, Any]:
    """Keywords for `trace` and `scaling`, checked as far as they can be without torch."""
    options = given(args, *STEP_OPTIONS)
    if for_training := given(args, *TRAINING_OPTIONS, "tokens"):
        mode = options.setdefault("mode", "train")
        if mode != "train":
            raise TraceError(f"{flag(next(iter(for_training)))} is for training. Leave it out, or use --mode train.")
    if "new_tokens" in options:
        options.setdefault("mode", "decode")
    if options.get("optimizer", "").lower() == "none":
        options["optimizer"] = None
    if args.zero is not None and args.fsdp is None and args.cp is None:
        raise TraceError("--zero is the stage at which --fsdp shards. Add --fsdp N, the devices that share the state.")
    for option, axis in {"cp_exchange": "cp", "sequence_parallel": "tp"}.items():
        if getattr(args, option) is not None and getattr(args, axis) is None:
            typed = flag(option if getattr(args, option) else f"no_{option}")
            raise TraceError(f"{typed} says how {flag(axis)} works. Add {flag(axis)} N, or leave it out.")
    if layout := given(args, *LAYOUT_OPTIONS):
        options["parallel"] = Parallel(**layout)
    return options


def overrides(args: Namespace) -> dict[str, Any]:
    changes: dict[str, Any] = {}
    for field, value in args.set or ():
        if changes.setdefault(field, value) != value:
            raise TraceError(f"--set gives {field} two values, {changes[field]!r} and {value!r}. Keep one.")
    return changes


def prepared(model: str, args: Namespace, changes: dict[str, Any]) -> Any:
    """The model, built once for any number of traces. This is where torch is imported."""
    from tracer.api.prepared import prepare

    return prepare(model, dtype=args.dtype, overrides=changes or None, trust_remote_code=args.trust_remote_code)


def tracer_for(model: str, args: Namespace, changes: dict[str, Any]) -> Callable[[int | None], "Trace"]:
    """A function from a length to a trace of `model`."""
    options = step_options(args) | given(args, *MEDIA_OPTIONS)
    with working(f"Loading {model}"):
        built = prepared(model, args, changes)
    return partial(at_length, partial(_trace, built, options, getattr(args, "input", None)), model)


def _trace(built: Any, options: dict[str, Any], shapes: Any, seq_len: int | None) -> "Trace":
    from tracer.api.assembly import weights_dtype
    from tracer.api.tracing import trace
    from tracer.libraries.inputs import inputs_of_shapes

    dtype = built.source.dtype or weights_dtype(built.module)
    return trace(built, seq_len, inputs=inputs_of_shapes(built.module, shapes, dtype) if shapes else None, **options)


def at_length(work: Callable[[int | None], Result], model: str, seq_len: int | None) -> Result:
    """`work(seq_len)`. A model that needs a length and has none gets a usual one."""
    from tracer.libraries.lengths import MissingLength

    try:
        with working(f"Tracing {model}"):
            return work(seq_len)
    except MissingLength as missing:
        usual = missing.suggested
    result = at_length(work, model, usual)
    tell(f"no --seq-len was given, so {model} is traced at {usual:,} tokens.")
    return result


def saved_trace(model: str) -> "Trace | None":
    """The trace in the file `model`. None for any other kind of model, a config.json among them."""
    from tracer.api.result import load
    from tracer.report.saved.files import is_saved_trace

    return load(model) if is_saved_trace(Path(model)) else None


def refuse_tracing_options(args: Namespace, model: str) -> None:
    if options := given(args, *ALL_OPTIONS):
        raise TraceError(
            f"{model} is a saved trace, so {flag(next(iter(options)))} cannot change it. "
            "Leave the option out, or name the model itself."
        )
