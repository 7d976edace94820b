"""The loop that runs the passes verifies and prints the graph after each."""

import re
from dataclasses import replace

import pytest
import torch
from support.helpers import check

import tensorglass as tg
from tensorglass.compiler import pipeline
from tensorglass.errors import InvalidGraph
from tensorglass.ir import pointwise as pw
from tensorglass.ir.builder import rewrite


def forget_sources(graph):
    return replace(graph, nodes=[*graph.nodes, replace(graph.outputs[0], sources=())])


def relu_to_exp(graph):
    return rewrite(graph, lambda g, node, inputs: g.add(pw.EXP, *inputs) if node.op == pw.RELU else None)


def plant_before_checkpoint(monkeypatch, graph_pass, when=True):
    original = pipeline.passes

    def passes(*arguments):
        early, late = pipeline.split_at_checkpoint(original(*arguments))
        return [*early, pipeline.Pass(graph_pass, when), pipeline.CHECKPOINT, *late]

    monkeypatch.setattr(pipeline, "passes", passes)


def test_a_broken_pass_is_blamed(empty_cache, monkeypatch):
    monkeypatch.setattr(pipeline, "simplify", forget_sources)
    with pytest.raises(InvalidGraph, match="after forget_sources"):
        check(torch.relu, torch.randn(3))


def test_a_broken_pass_before_the_checkpoint_is_blamed(monkeypatch):
    plant_before_checkpoint(monkeypatch, forget_sources)
    with pytest.raises(InvalidGraph, match="after forget_sources"):
        tg.compile(torch.relu, (torch.randn(3),))


def test_a_pass_that_is_switched_off_does_not_run(monkeypatch):
    plant_before_checkpoint(monkeypatch, forget_sources, when=False)
    check(torch.relu, torch.randn(3))


def test_debug_level_2_shows_which_pass_before_the_checkpoint_changed_the_graph(monkeypatch, capsys):
    plant_before_checkpoint(monkeypatch, relu_to_exp)
    monkeypatch.setenv("TENSORGLASS_DEBUG", "2")
    tg.compile(torch.relu, (torch.randn(3),))
    graphs = dict(re.findall(r"=== graph (.*?) ===\n(.*?)\n\n", capsys.readouterr().err, re.S))
    titles = ["as traced", "after relu_to_exp", "after track_values", "after fuse_attention"]
    assert [title for title in graphs if title in titles] == titles
    assert "= relu(" in graphs["as traced"] and graphs["after fuse_attention"] == "unchanged"
    assert "= exp(" in graphs["after relu_to_exp"] and "= relu(" not in graphs["after relu_to_exp"]
