"""The order in which the flexible GEMM gives tiles to clusters, worked out in Python's integers."""

import itertools
import json

import pytest

from tests.support.commands import ROOT, run_python

RANKS = """
import json, operator, sys
sys.path.append("specs/gemm")
from flexible import placement
placement.divide, placement.Int32 = operator.floordiv, int
json.dump({
    f"{count} of {blocks}": [
        placement.rank_of(cluster, placement.deal_out(count, blocks)) for cluster in range(count)
    ]
    for blocks in range(1, 17)
    for count in range(1, 300 // blocks)
}, sys.stdout)
"""
# The GPC of each cluster, from %smid on an idle H200. A letter is a TPC that stands alone.
DEALS = {
    1: "bcda67012345bcda" + "67012345" * 7 + "6712345" * 8,
    2: "bcda" + "45670123" * 4 + "4567123" * 4,
    4: "56701234" * 2 + "5671234" * 2,
}


@pytest.fixture(scope="module")
def ranks():
    return json.loads(run_python("-c", RANKS, cwd=ROOT).stdout)


def test_each_tile_goes_to_one_cluster_however_many_there_are(ranks):
    assert len(ranks) > 900
    for case, found in ranks.items():
        assert sorted(found) == list(range(len(found))), case


@pytest.mark.parametrize(("blocks", "deal"), DEALS.items())
def test_the_clusters_of_a_gpc_get_tiles_that_follow_each_other(ranks, blocks, deal):
    in_order = sorted(zip(ranks[f"{len(deal)} of {blocks}"], deal, strict=True))
    runs = [gpc for gpc, _ in itertools.groupby(gpc for _, gpc in in_order) if gpc.isdigit()]
    assert sorted(runs) == list("01234567")
