"""The ways to train a model on a cluster that fit in memory, fastest first; or how many devices it needs.

examples:
  tracer plan llama-3.3-70b --seq-len 8k --global-batch 2048 --device h100 --devices 1024
  tracer plan qwen3-235b-a22b --seq-len 4k --global-batch 8192 --device h100 --devices 512 --tuned
  tracer plan llama-3.1-8b --seq-len 8k --global-batch 64 --device a100
"""

import json
import shlex
from argparse import ArgumentParser, Namespace
from dataclasses import replace
from functools import partial
from typing import Any

from tracer import limits
from tracer.cli import quantities, tracing
from tracer.cli.output import Output, add_output_options
from tracer.cli.process import COMMANDS, Status, working
from tracer.errors import TraceError
from tracer.studies.planning.result import MAX_LAYOUTS


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "tracer plan MODEL --global-batch N --device NAME [options]"
    parser.add_argument("model", metavar="MODEL", help=tracing.MODEL_HELP)
    add, batch = parser.add_argument_group("the job").add_argument, quantities.count_up_to(limits.MAX_BATCH_SIZE)
    add("--seq-len", type=tracing.length, metavar="N", help="such as 4096, 4,096 or 32k")
    add("--global-batch", type=batch, required=True, metavar="N", help="samples in one optimizer step")
    tracing.add_media_options(add)
    tracing.add_recipe_options(add)
    add = parser.add_argument_group("the cluster").add_argument
    add("--device", required=True, metavar="NAME", help="such as h100; see `tracer list devices`")
    add("--devices", type=tracing.device_count, metavar="N", help="how many of them (default: the fewest that work)")
    tracing.add_device_options(add)
    add("--tuned", action="store_true", default=None, help="predict a compiled stack, not eager torch")
    add("--top", type=quantities.count_up_to(MAX_LAYOUTS), metavar="N", help="layouts to show (default: 10)")
    tracing.add_model_options(parser)
    add_output_options(parser)


def run(args: Namespace) -> int:
    output, changes = Output(args, [args.model]), tracing.overrides(args)
    device = tracing.device(args)
    if tracing.saved_trace(args.model) is not None:
        raise TraceError(f"{args.model} is a saved trace, which holds one layout. Name the model itself.")
    options = tracing.given(args, "global_batch", "devices", "tuned", "top", "dtype", *tracing.RECIPE_OPTIONS)
    options |= tracing.given(args, *tracing.MEDIA_OPTIONS) | {"device": device}
    with working(f"Loading {args.model}"):
        from tracer.api.studies.planning import plan

        built = tracing.prepared(args.model, args, changes)
    found = tracing.at_length(partial(plan, built, **options), args.model, args.seq_len)
    found = replace(found, command=_trace_command(args, changes))
    output.show(found, table=found.table, data=found.to_dict)
    return Status.OK


def _trace_command(args: Namespace, changes: dict[str, Any]) -> str:
    """The same model and device, for the command that traces one layout."""
    words = ["tracer", *["trace"] * (args.model in COMMANDS), args.model]
    options = ("seq_len", *tracing.MEDIA_OPTIONS, "dtype", *tracing.RECIPE_OPTIONS, "device", *tracing.DEVICE_OPTIONS)
    for option, value in tracing.given(args, *options).items():
        separator = "x" if option == "resolution" else ","
        if option != "recompute":  # each layout says so itself
            words += [tracing.flag(option), separator.join(map(str, value)) if isinstance(value, tuple) else str(value)]
    for field, value in changes.items():
        words += ["--set", f"{field}={json.dumps(value)}"]
    words += [tracing.flag(switch) for switch in ("tuned", "trust_remote_code") if getattr(args, switch)]
    return shlex.join(words)
