"""A trace on one screen."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

from tracer.analysis.ledger import ROOT, Ledger
from tracer.graph.setup import Setup
from tracer.report import job
from tracer.report.audit import Audit, per_sample, verdict
from tracer.report.breakdown import Breakdown
from tracer.report.memory import PARTS
from tracer.report.text import units
from tracer.report.text.display import Block, Document, Facts, Paragraph, ScreenTable, Table, Title
from tracer.report.text.folding import fold

SCREEN_LINES = 40
FEWEST_LAYER_ROWS = 4
SENTENCES_SHOWN = 5  # of assumptions, and of notes
NAMES_SHOWN = 3
NEGLIGIBLE = 1e-4

Fact = tuple[str, str]


def summary(ledger: Ledger) -> list[Block]:
    """The verdict, the audit, the layers and the facts. The layers get the lines that the rest leaves.

    A pipeline's ranks come on top of that screen.
    """
    overview = Audit(ledger).table() if ledger.setup.has_tokens else _kinds(ledger)
    heading = title(ledger.setup) + (", tuned" if ledger.is_tuned else "")
    above: list[Block] = [Title(heading), Paragraph(headline(ledger)), overview]
    ranks = [job.shortened(job.rank_memory(ledger), ledger.rank)] if ledger.setup.pipeline else []
    below = Facts(facts(ledger, SENTENCES_SHOWN))
    taken = len(str(Document([*above, below])).splitlines()) + 4  # heading, rule, total and a blank line
    return [*above, _layers(ledger, max(FEWEST_LAYER_ROWS, SCREEN_LINES - taken)), *ranks, below]


def headline(ledger: Ledger) -> str:
    """The verdict, and whose it is."""
    return f"On {job.device_in_words(ledger)}: {verdict(ledger)}" if job.is_sharded(ledger.setup) else verdict(ledger)


def _kinds(ledger: Ledger) -> Table:
    """What stands in place of the audit where there are no tokens."""
    table = Breakdown(ledger, "kind").table()
    records = [record for record in table.records if record["flops"] or record["bytes"]]
    return ScreenTable(table.columns, sorted(records, key=lambda record: -record["flops"]), table.total)


def _layers(ledger: Ledger, limit: int) -> Table:
    """The folded layers, without containers whose own cost is too small to show in the total."""
    table = Breakdown(ledger, "layer").folded(limit)
    names = {ROOT: f"{ROOT} and optimizer"} if ledger.audit.get("optimizer") else {}
    records = [
        {**record, "layer": names.get(record["layer"], record["layer"])}
        for record in table.records
        if record["params"] or record["flops"] or record["bytes"] > NEGLIGIBLE * ledger.total.bytes
    ]
    return replace(table, records=records)


def title(setup: Setup) -> str:
    batch = f"batch {setup.batch_size:,}"
    if setup.grad_accum > 1:
        batch += f" x {setup.grad_accum:,} accumulated"
    if setup.generation:
        prompts, decoded = setup.generation.prompts, setup.generation.decoded
        after = f"{prompts:,} prompts" if prompts > 1 else f"a prompt of {setup.seq_len:,}"
        return f"{setup.name}: generation of {prompts + decoded:,} tokens after {after}, {batch}"
    if setup.mode == "decode":
        return f"{setup.name}: decode step at a context of {units.plural(setup.seq_len, 'token')}, {batch}"
    step = {"train": "training step", "prefill": "prefill"}.get(setup.mode, "forward pass")
    if setup.has_tokens:
        tokens = setup.block_tokens or setup.seq_len
        length = f" over {tokens:,} tokens" if tokens > 1 else ""
    else:
        length = f" at length {setup.seq_len:,}" if setup.has_length else ""
    return f"{setup.name}: {step}{length}, {batch}"


def facts(ledger: Ledger, limit: int | None = None) -> list[Fact]:
    memory = _memory(ledger) if ledger.setup.mode != "forward" else ()
    return [
        *_whole_job(ledger),
        *_what_ran(ledger),
        *_work(ledger),
        *memory,
        *_collectives(ledger),
        *remarks(ledger, limit),
    ]


def remarks(ledger: Ledger, limit: int | None = None) -> list[Fact]:
    return [
        *_stack(ledger),
        *_sentences("Assumed", ledger.assumptions, "assumptions", limit),
        *_sentences("Note", ledger.notes, "notes", limit),
    ]


def _stack(ledger: Ledger) -> Iterator[Fact]:
    setup = ledger.setup
    if ledger.is_tuned and not ledger.has_eager_counts:
        runner = "torch.compile" if setup.mode == "train" else "a serving engine"
        reason = ". The module is compiled, and `tuned` has these figures" if setup.is_compiled else ""
        eager = ledger.eager
        peak, moved = units.size(eager.footprint.memory.peak), units.size(eager.total.bytes)
        yield "Stack", f"tuned, as {runner} runs it{reason}. Run eagerly, it peaks at {peak} and moves {moved}"
    elif setup.is_compiled:
        yield "Stack", "eager. The module is compiled: `tuned`, or --tuned, has its figures"


def _whole_job(ledger: Ledger) -> Iterator[Fact]:
    if job.is_sharded(ledger.setup):
        yield "Layout", job.layout_in_words(ledger.setup)
        yield "Whole job", job.job_in_words(ledger)
        yield "Per device", "all other FLOPs, bytes and memory. The batch is one replica's, and parameters are whole"


def _collectives(ledger: Ledger) -> Iterator[Fact]:
    if words := job.traffic_in_words(ledger) if ledger.setup.parallel else None:
        yield "Collectives", words


def _what_ran(ledger: Ledger) -> Iterator[Fact]:
    setup = ledger.setup
    precision = f"{setup.dtype} weights, " + (f"autocast to {setup.autocast}" if setup.autocast else "no autocast")
    yield "Input", f"{setup.inputs or 'none'}; {precision}"
    counts = [f"{ledger.params:,}", f"{units.count(ledger.matmul_params)} in matrix products"]
    if ledger.active_params != ledger.params:
        counts.append(f"{units.count(ledger.active_params)} active")
    if setup.mode == "train" and ledger.trainable_params != ledger.params:
        counts.append(f"{units.count(ledger.trainable_params)} trainable")
    yield "Parameters", "; ".join(counts)
    if share := units.ratio(ledger.unsplit_flops, ledger.total.flops):
        yield "Not split", f"{units.percent(share)} of these FLOPs are repeated by every tensor-parallel rank"
    if setup.mode != "train" and setup.recipe.words:  # that of a training step stands below its memory
        yield "Recipe", "; ".join(setup.recipe.words)
    if setup.loss:
        yield "Loss", setup.loss
    if ledger.never_ran:
        names = [group.label for group in fold(dict.fromkeys(ledger.never_ran))]
        more = f" and {len(names) - NAMES_SHOWN:,} more" if len(names) > NAMES_SHOWN else ""
        yield "Never ran", "; ".join(names[:NAMES_SHOWN]) + more


def _work(ledger: Ledger) -> Iterator[Fact]:
    total, setup = ledger.total, ledger.setup
    has_all_work = setup.has_tokens and setup.tokens and not job.is_sharded(setup)  # or the whole job's line has it
    per_token = f"; {units.flops(total.flops / setup.tokens)} per token" if has_all_work else ""
    yield "FLOPs", f"{total.matmul_flops:,} matmul + {units.flops(total.vector_flops)} vector{per_token}"
    if setup.has_tokens and setup.unit != "token":
        yield f"Per {setup.sample}", per_sample(ledger)
    beside = {"masked": total.masked_flops, "recomputed": total.recomputed_flops, "wasted": total.wasted_flops}
    if left_out := [f"{units.flops(value)} {name}" for name, value in beside.items() if value]:
        run = f"; kernels run {units.flops(total.hardware_flops)}" if total.hardware_flops != total.flops else ""
        yield "Not counted", ", ".join(left_out) + run
    if ledger.crossover is not None:
        where = " on this pipeline rank" if setup.pipeline else ""
        yield (
            "Crossover",
            f"attention costs as much as the weights{where} from {units.plural(ledger.crossover, 'token')}",
        )


def _memory(ledger: Ledger) -> Iterator[Fact]:
    footprint = ledger.footprint
    memory = footprint.memory
    parts = [f"{name.replace('kv_', '')} {units.size(size)}" for name in PARTS if (size := getattr(memory, name))]
    on_host = f"; {units.size(memory.host)} on the host" if memory.host else ""
    yield "Memory", f"peak {units.size(memory.peak)}" + (f"; {', '.join(parts)}" if parts else "") + on_host
    if ledger.setup.mode == "train":
        yield "Recipe", _recipe(ledger)
    else:
        cache = f"; the cache grows by {units.binary_size(footprint.kv_bytes_per_token)} per token"
        yield "Traffic", f"at least {units.size(footprint.min_bytes)}{cache if footprint.kv_bytes_per_token else ''}"


def _recipe(ledger: Ledger) -> str:
    memories, trainable = [stage.footprint.memory for stage in ledger.stages], ledger.trainable_params
    parts = [ledger.setup.optimizer or "no optimizer", *ledger.setup.recipe.words]
    if trainable:
        has_frozen = trainable < ledger.params
        held = fmean(each.gradients + each.optimizer + (0 if has_frozen else each.weights) for each in memories)
        beside = ", beside the weights" if has_frozen else ""
        beside += (
            " on the average device" if ledger.setup.pipeline else " on each device" if ledger.setup.parallel else ""
        )
        each = units.significant(held / trainable, 3)
        parts.append(f"{each} {'byte' if each == '1' else 'bytes'} per trainable parameter{beside}")
    return "; ".join(parts)


def _sentences(label: str, sentences: Sequence[str], attribute: str, limit: int | None) -> Iterator[Fact]:
    shown = sentences[:limit]
    for sentence in shown:
        yield label, sentence
    if len(sentences) > len(shown):
        yield label, f"{len(sentences) - len(shown):,} more are in `{attribute}`, and in the JSON and HTML reports."
