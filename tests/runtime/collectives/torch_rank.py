"""One of the processes of test_torch_group.py: real gloo, a simulated driver, and a double of
torch's symmetric memory that has both of its faults."""

import ctypes
import datetime
import json
import mmap
import sys
import types
from pathlib import Path

import torch
from torch import distributed
from torch.distributed import _symmetric_memory as symmetric

from tests.support import simulated_gpu

WORLD = 4


class SymmetricMemory:
    """A block is a file that each rank maps. The keys are those of torch's StoreExchange."""

    def __init__(self, gpu, folder, rank):
        self._gpu, self._folder, self._rank = gpu, folder, rank
        self._blocks, self._count = [], 0

    def _map(self, path):
        with open(path, "r+b") as file:
            memory = mmap.mmap(file.fileno(), 0)
        block = (ctypes.c_char * len(memory)).from_buffer(memory)
        self._gpu.live[ctypes.addressof(block)] = block
        return ctypes.addressof(block)

    def empty_strided_p2p(self, size, stride, dtype, device):
        path = self._folder / f"block-{self._rank}-{len(self._blocks)}"
        path.write_bytes(bytes(size[0]))
        address = self._map(path)
        self._blocks.append(types.SimpleNamespace(path=path, data_ptr=lambda: address, peers=None))
        return self._blocks[-1]

    def empty(self, size, dtype, device):
        """As the pool may do, it gives each rank a block of another age."""
        if len(self._blocks) < 2:
            return self.empty_strided_p2p((size,), (1,), dtype, device)
        return self._blocks[self._rank % 2]

    def rendezvous(self, block, group):
        if block.peers is None:
            store = distributed.distributed_c10d._get_process_group_store(group)
            keys = [f"symmetric/{self._count}/{rank}" for rank in range(group.size())]
            self._count += 1
            store.set(keys[group.rank()], str(block.path))
            block.peers = [self._map(path.decode()) for path in store.multi_get(keys)]
            block.peers[group.rank()] = block.data_ptr()
        return types.SimpleNamespace(buffer_ptrs=block.peers, multicast_ptr=0)


def main(library, bundle_path, folder, port, rank):
    double = SymmetricMemory(simulated_gpu.install(library), Path(folder), rank)
    import runtime
    from runtime import collectives
    from runtime.collectives import _rendezvous

    symmetric._SymmetricMemory, symmetric.empty = double, double.empty
    symmetric.rendezvous, torch.cuda.current_device = double.rendezvous, lambda: 0
    _rendezvous._DEADLINE, usual = datetime.timedelta(seconds=3), datetime.timedelta(seconds=200)
    store = distributed.TCPStore("127.0.0.1", int(port), timeout=usual)
    distributed.init_process_group("gloo", store=store, rank=rank, world_size=WORLD, timeout=usual)
    bundle, half = runtime.load(bundle_path), distributed.new_subgroups(2)[0]

    def operation(process_group=None):
        try:
            with collectives.TorchGroup(process_group) as group, torch.inference_mode():
                return collectives.AllReduce(bundle, group, hidden=64, capacity=1).transport
        except runtime.CallError as error:
            return str(error)

    seen = {"after closing": [operation() for _ in range(3)]}
    if rank < 2:
        assert operation(half) == "peers"
    seen["after one half"] = operation()
    if rank >= 2:
        assert operation(half) == "peers"
    seen["after both halves"] = operation()
    if rank < 2:
        double.rendezvous(double.empty_strided_p2p((64,), (1,), None, None), half)
    seen["after another library"], seen["after that"] = operation(), operation()
    assert store.timeout == usual
    print(json.dumps(seen))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:5], int(sys.argv[5]))
