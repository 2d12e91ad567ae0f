"""A trace leaves the garbage collector little to do, and keeps it from nothing."""

import subprocess
import sys
import weakref

import pytest
from torch import nn

import tracer
from models.gpt import GPT, GPTConfig
from tests.support import meta

CHURN = """
import gc
from tracer.interpreter.collector import collecting_rarely

heap = [[] for _ in range(200_000)]
gc.collect()
{prelude}
frozen, before = gc.get_freeze_count(), gc.get_stats()[2]["collections"]
for _ in range(60):
    with collecting_rarely():
        graph = [[] for _ in range(20_000)]
        {link}
print(gc.get_stats()[2]["collections"] - before, len(gc.get_objects()), gc.get_freeze_count() > 0.9 * frozen)
"""


def churn(prelude="", link=""):
    script = CHURN.format(prelude=prelude, link=link)
    collections, objects, is_frozen = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    return int(collections), int(objects), is_frozen == "True"


def test_graphs_that_are_freed_bring_on_no_full_collection():
    assert churn()[0] == 0


def test_graphs_with_cycles_do_not_pile_up():
    assert churn(link="graph.append(graph)")[1] < 200_000 + 30 * 20_000


def test_what_the_program_has_frozen_stays_frozen():
    assert churn(prelude="gc.freeze()")[2]


@pytest.mark.parametrize("mode", ["forward", "train"])
@pytest.mark.parametrize("name", ["in place", "masked attention"])
def test_a_dropped_trace_is_freed_without_the_collector(name, mode):
    if name == "in place":
        model = nn.Sequential(*(layer for _ in range(40) for layer in (nn.Linear(4, 4), nn.ReLU(inplace=True))))
        t = tracer.trace(model, inputs=meta(3, 4), mode=mode)
    else:
        t = tracer.trace(GPT(GPTConfig(vocab_size=11, layers=4, heads=2, width=8)), 7, mode=mode)
    assert t.memory.peak
    graph = t.ledger.priced.graph
    first, alive = graph.ops[0], weakref.ref(graph)
    del t, graph
    assert alive() is None
    assert sys.getrefcount(first) == 2  # this name, and the argument
