"""Exact FLOPs, bytes and memory of a PyTorch model, without weights or a GPU.

examples:
  tracer llama-3.3-70b --seq-len 4096
  tracer llama-3.3-70b --seq-len 32k --mode decode --device h100 --devices 2
  tracer llama-2-7b --seq-len 4096 --tokens 2T --device h100 --devices 1,024 --mfu 0.4
  tracer torchvision.models:resnet50 --input 8x3x224x224
  tracer ./config.json --seq-len 8k --mode train --output report.html
"""

from argparse import Action, ArgumentParser, Namespace
from typing import TYPE_CHECKING, Any

from tracer.analysis.ledger import KEYS, MEMORY_KEYS
from tracer.cli import quantities, tracing
from tracer.cli.measured import check_profile_options, show_measured
from tracer.cli.output import Output, add_output_options
from tracer.cli.process import Status, tell, working
from tracer.errors import TraceError
from tracer.report.text import units

if TYPE_CHECKING:
    from tracer.api.result import Trace
    from tracer.report.estimates import EstimateReport
    from tracer.report.text.display import Block, Tabular

QUESTIONS = ("tokens", "mfu", "step_seconds")


class _PrintVersion(Action):
    def __call__(self, parser: ArgumentParser, *_: Any) -> None:
        from importlib.metadata import version  # too slow to import for every run

        print("tracer", version("flop-tracer"))
        parser.exit()


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "tracer [COMMAND] MODEL [options]"
    parser.add_argument("model", metavar="MODEL", help=f"{tracing.MODEL_HELP}; or a saved trace")
    parser.add_argument("--seq-len", type=tracing.length, metavar="N", help="such as 4096, 4,096 or 32k")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="show the version and exit")
    tracing.add_model_options(parser)
    tracing.add_input_options(parser)
    tracing.add_step_options(parser)

    tables = parser.add_argument_group("tables, in place of the summary")
    one_table = tables.add_mutually_exclusive_group()
    one_table.add_argument("--by", choices=(*KEYS, "memory"), help="costs under this key, or memory in detail")
    one_table.add_argument("--memory-by", choices=MEMORY_KEYS, help="what is alive at the peak, under this key")
    one_table.add_argument("--ops", metavar="LAYER", help="the operators of a module, by its path or layer number")
    one_table.add_argument(
        "--advise", action="store_true", default=None, help="with --device: changes that save memory or time"
    )
    tables.add_argument("--fold", action="store_true", help="with --by layer: one row for layers that are alike")

    add = parser.add_argument_group("time").add_argument
    add("--device", metavar="NAME", help="such as h100; see `tracer list devices`")
    add("--devices", type=tracing.device_count, metavar="N", help="how many of them")
    tracing.add_device_options(add)
    add("--tuned", action="store_true", default=None, help="the step as a compiler or a serving engine runs it")
    add("--tokens", type=quantities.tokens, metavar="N", help="time a training run this long: 2e12, 2T, 50B")
    add("--mfu", type=quantities.fraction, metavar="X", help="with --tokens: assume this MFU, such as 0.4 or 40%%")
    add("--step-seconds", type=quantities.seconds, metavar="S", help="a measured step time, for MFU, HFU and MBU")
    add("--profile", metavar="FILE", help="a torch.profiler trace of this step: measured beside predicted time")

    add = parser.add_argument_group(f"budget (exit status {Status.OVER_BUDGET:d} when passed)").add_argument
    add("--max-flops", type=quantities.flops, metavar="N", help="of the step: 6e14 or 600T")
    add("--max-memory", type=quantities.size, metavar="SIZE", help="peak on one device: 80GB or 80GiB")
    add_output_options(parser)


def run(args: Namespace) -> int:
    output = Output(args, [args.model, *([args.profile] if args.profile else [])])
    _check(args, output)
    trace = tracing.saved_trace(args.model)
    if trace is None:
        trace = tracing.tracer_for(args.model, args, tracing.overrides(args))(args.seq_len)
    else:
        tracing.refuse_tracing_options(args, args.model)
    trace = trace.tuned if args.tuned else trace
    shown = trace if args.ops is None else trace.stages[trace.ledger.rank_of(_layer_path(trace, args.ops))]
    estimate = trace.on(device, args.devices) if (device := tracing.device(args)) else None
    if args.profile is None:
        _show(shown, estimate, args, output)
    else:
        show_measured(trace, args, output)
    if excesses := _over_budget(trace, estimate, args):
        tell(f"over budget: {'; '.join(excesses)}.")
        return Status.OVER_BUDGET
    return Status.OK


def _check(args: Namespace, output: Output) -> None:
    """All that can be refused before torch is imported."""
    if args.profile is not None:
        check_profile_options(args)
    options = tracing.given(args, "devices", *tracing.DEVICE_OPTIONS, "advise", *QUESTIONS)
    if tracing.device(args) is None and options:
        raise TraceError(f"{tracing.flag(next(iter(options)))} needs a device. Add one, such as --device h100.")
    if args.mfu is not None and args.tokens is None:
        raise TraceError("--mfu is the speed assumed for a run. Add --tokens, or use --step-seconds to get your MFU.")
    if args.fold and (args.by != "layer" or args.device):
        raise TraceError("--fold applies to --by layer, with no --device. Leave it out.")
    if output.format == "csv" and (questions := tracing.given(args, *QUESTIONS)):
        raise TraceError(
            f"CSV has no place for the answer to {tracing.flag(next(iter(questions)))}. Use --format json."
        )


def _show(trace: "Trace", estimate: "EstimateReport | None", args: Namespace, output: Output) -> None:
    from tracer.report.job import layout_facts
    from tracer.report.saved.documents import to_document
    from tracer.report.summary import remarks, title
    from tracer.report.text.display import Document, Facts, Title
    from tracer.studies.advice.result import Advice

    questions = tracing.given(args, *QUESTIONS)
    chosen = _chosen_table(trace, estimate, args)
    if output.format == "html" and chosen is None:
        with working("Drawing the report"):
            page = trace.to_page(tracing.device(args), args.devices, **questions)
        output.write(page)
        return

    blocks: list[Block] = list((trace if chosen is None else chosen).blocks())
    if chosen is not None and output.format == "table" and not args.advise:
        said = [*layout_facts(trace.ledger), *remarks(trace.ledger), *_split_of_memory(estimate, args)]
        blocks = [Title(title(trace.ledger.setup)), *blocks, *([Facts(said)] if said else [])]
    if estimate is not None and (chosen is None or questions):
        blocks += estimate.document(**questions).blocks()
        if chosen is None and output.format not in ("json", "csv") and (remedies := trace._remedies(estimate)):
            blocks.append(Facts(remedies))

    def data() -> dict[str, Any]:
        document = to_document(trace.ledger, [args.by] if args.by in KEYS else [])
        if isinstance(chosen, Advice):
            document["advice"] = chosen.to_dict()
        elif chosen is not None:
            document["table"] = chosen.rows()
        if estimate is not None:
            document["estimate"] = estimate.to_dict(**questions)
        return document

    def table() -> "Tabular":
        return _breakdown(trace, estimate, "layer") if chosen is None else chosen

    output.show(Document(blocks), table=table, data=data)
    if output.format == "csv":  # the file has no place for them
        for sentence in trace.assumptions:
            tell(f"assumed: {sentence}")


def _split_of_memory(estimate: "EstimateReport | None", args: Namespace) -> list[tuple[str, str]]:
    """An ideal split has a peak on each device, but no tensors of its own."""
    is_of_memory = args.by == "memory" or args.memory_by
    if not is_of_memory or estimate is None or estimate.devices == 1 or estimate.ledger.setup.parallel:
        return []
    each = f"Split over {estimate.devices:,}, each peaks at {units.size(estimate.bytes_per_device)}"
    return [("Devices", f"These are the whole step's bytes. {each}; --fsdp gives one device's parts.")]


def _chosen_table(trace: "Trace", estimate: "EstimateReport | None", args: Namespace) -> "Tabular | None":
    if args.advise and estimate is not None:
        with working("Trying changes"):
            return trace.advise(estimate.device, args.devices)
    if args.ops is not None:
        return trace.ops(_layer_path(trace, args.ops))
    if args.by == "memory":
        return trace.memory
    if args.memory_by:
        return trace.memory.by(args.memory_by)
    if args.fold:
        return trace.by(args.by).folded()
    return _breakdown(trace, estimate, args.by) if args.by else None


def _breakdown(trace: "Trace", estimate: "EstimateReport | None", key: str) -> "Tabular":
    return trace.by(key) if estimate is None else estimate.table(key)


def _layer_path(trace: "Trace", layer: str) -> str:
    if layer in trace or not layer.isdecimal():
        return layer
    layers = trace.ledger.all_layers
    if int(layer) >= len(layers):
        raise TraceError(
            f"{trace.name} has {units.plural(len(layers), 'layer')}, numbered from 0, so there is no layer "
            f"{layer}. Give a lower number, or a path from --by module."
        )
    return layers[int(layer)]


def _over_budget(trace: "Trace", estimate: "EstimateReport | None", args: Namespace) -> list[str]:
    excesses = []
    if args.max_flops is not None and trace.flops > args.max_flops:
        over = units.flops(trace.flops - args.max_flops)
        excesses.append(f"{units.flops(trace.flops)} is {over} past --max-flops {units.flops(args.max_flops)}")
    if args.max_memory is not None:
        peak = trace.memory.peak if estimate is None else estimate.bytes_per_device
        if peak > args.max_memory:
            over = units.size(peak - args.max_memory)
            excesses.append(f"a peak of {units.size(peak)} is {over} past --max-memory {units.size(args.max_memory)}")
    return excesses
