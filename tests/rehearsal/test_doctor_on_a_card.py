"""The doctor's check of CUDA graphs passes on a sound card, and finds a replay that is wrong."""

from contextlib import nullcontext
from unittest import mock

import pytest

from wcacl_fast.training.backends.graphs import Graph
from wcacl_fast.workflows.doctor.check import Check, verdict_of_all
from wcacl_fast.workflows.doctor.graphs import graphs
from wcacl_fast.workflows.doctor.site import site_of


def replay_the_captured_batch(graph, _batch):
    """The check at the capture has that very batch, and so cannot see this."""
    graph.graph.replay()
    return graph.losses.clone()


def verdict(ranks, folder, is_stale):
    with mock.patch.object(Graph, "replay", replay_the_captured_batch) if is_stale else nullcontext():
        return verdict_of_all(Check("graphs", graphs), site_of(ranks, None, folder))


@pytest.mark.parametrize("is_stale", [False, True])
def test_the_check_of_graphs(on_cards, tmp_path, is_stale):
    found = on_cards()(verdict, tmp_path, is_stale)
    assert "5 steps from CUDA graphs differ" in found.detail
    assert found.ok != is_stale and ("train.cuda_graphs = false" in found.detail) == is_stale
