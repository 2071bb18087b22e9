"""TorchGroup across four processes, against the faults of torch's symmetric memory."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.commands import run_python
from tests.support.simulated_gpu import compile_simulator

torch = pytest.importorskip("torch")


@pytest.fixture(scope="module")
def ranks(tmp_path_factory, sampled_bundle):
    """What came of each step of torch_rank.py, on each rank."""
    folder = tmp_path_factory.mktemp("ranks")
    store = torch.distributed.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    arguments = compile_simulator(folder), sampled_bundle, folder, store.port

    def run(rank):
        script = "-m", "tests.runtime.collectives.torch_rank"
        result = run_python(
            *script, *arguments, rank, env={"GLOO_SOCKET_IFNAME": "lo"}, timeout=150
        )
        return json.loads(result.stdout.splitlines()[-1])

    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(run, range(4)))


def test_an_operation_after_a_close_gets_new_blocks(ranks):
    assert [seen["after closing"] for seen in ranks] == [["peers"] * 3] * 4


def test_an_operation_on_one_subgroup_is_noticed_at_once_and_can_be_made_up_for(ranks):
    for seen in ranks:
        assert "got [4, 4, 3, 3]" in seen["after one half"]
        assert "larger groups first" in seen["after one half"]
        assert seen["after both halves"] == "peers"


def test_another_librarys_rendezvous_costs_one_deadline_and_no_hang(ranks):
    for seen in ranks:
        assert "did not end in 3 seconds" in seen["after another library"]
        assert "start the processes again" in seen["after that"]
