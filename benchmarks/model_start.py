"""The time from starting a process to its first token, for the example and for the peer.

Run as a program, this is the peer: it reads the prompt eagerly, and compiles the step that follows.
It has the settings that start soonest: one layer is compiled for all, in the default mode.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROMPT = "A cubin is half of a kernel. " * 4


def seconds_to_first_line(*arguments: object, **variables: str) -> float:
    command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
    environment = os.environ | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        seconds = time.perf_counter() - start
        process.stdout.read()
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def our_start(bundle: Path, model: Path) -> float:
    return seconds_to_first_line("examples.decode", bundle, model, PROMPT, "--tokens", 1)


def peer_starts(model: Path, attention: str) -> tuple[float, float]:
    """With empty caches, and then with those that the first run left."""
    with tempfile.TemporaryDirectory() as folder:
        names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        caches = {name: f"{folder}/{name}" for name in names}
        command = "benchmarks.model_start", model, attention
        return seconds_to_first_line(*command, **caches), seconds_to_first_line(*command, **caches)


def first_token_of_the_peer(path: Path, attention: str) -> int:
    import torch

    from benchmarks.model_peer import Peer, Settings, transformers_model
    from examples.decode.config import read_config
    from examples.decode.weights import assemble, random_source

    torch.set_grad_enabled(False)
    config, text = read_config(path), torch.tensor([list(PROMPT.encode())], device="cuda")
    model = transformers_model(path, config, assemble(config, random_source("cuda")))
    read, last = model.model(text[:, :-1], use_cache=True).past_key_values, text.shape[1] - 1
    peer = Peer(
        model, config, 1, 128, Settings(attention, "default"), model.lm_head.weight.new_zeros
    )
    graph = peer.capture()
    for cache, layer in zip(peer.caches, read.layers, strict=True):
        cache.keys[:, :, :last], cache.values[:, :, :last] = layer.keys, layer.values
    peer.tokens.copy_(text[:, last:])
    peer.position.fill_(last)
    graph.replay()
    return int(peer.tokens)


if __name__ == "__main__":
    print(first_token_of_the_peer(Path(sys.argv[1]), sys.argv[2]), flush=True)
