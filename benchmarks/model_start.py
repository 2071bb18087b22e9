"""The time from starting a process to its first token, for the example and for the peer.

Run as a program, this is the peer. Like transformers' `generate`, it takes the first token from an
eager run of the prompt, and compiles the step that follows. It has the settings that start soonest:
one layer is compiled for all, in the default mode.
"""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).parent.parent
PROMPT = "A cubin is half of a kernel. " * 4


def seconds_to_each_line(*arguments: object, **variables: str) -> list[float]:
    command, start = [sys.executable, "-m", *map(str, arguments)], time.perf_counter()
    environment = os.environ | variables
    with subprocess.Popen(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE) as process:
        seconds = [time.perf_counter() - start for _ in process.stdout]
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    return seconds


def our_start(bundle: Path, model: Path) -> float:
    return seconds_to_each_line("examples.decode", bundle, model, PROMPT, "--tokens", 1)[0]


def peer_starts(model: Path, attention: str) -> list[list[float]]:
    """With empty caches, and then with those that the first run left."""
    with tempfile.TemporaryDirectory() as folder:
        names = ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "CUDA_CACHE_PATH")
        caches = {name: f"{folder}/{name}" for name in names}
        command = "benchmarks.model_start", model, attention
        return [seconds_to_each_line(*command, **caches) for _ in range(2)]


def tokens_of_the_peer(path: Path, attention: str) -> Iterator[int]:
    import torch

    from benchmarks.model_peer import Peer, Settings, transformers_model
    from examples.decode.config import read_config
    from examples.decode.weights import assemble, random_source

    torch.set_grad_enabled(False)
    config, text = read_config(path), torch.tensor([list(PROMPT.encode())], device="cuda")
    model = transformers_model(path, config, assemble(config, random_source("cuda")))
    read, length = model(text, use_cache=True, logits_to_keep=1), text.shape[1]
    first = read.logits.argmax(-1)
    yield int(first)
    peer = Peer(
        model, config, 1, 128, Settings(attention, "default"), model.lm_head.weight.new_zeros
    )
    graph = peer.capture()
    for cache, layer in zip(peer.caches, read.past_key_values.layers, strict=True):
        cache.keys[:, :, :length], cache.values[:, :, :length] = layer.keys, layer.values
    peer.tokens.copy_(first)
    peer.position.fill_(length)
    graph.replay()
    yield int(peer.tokens)


if __name__ == "__main__":
    for token in tokens_of_the_peer(Path(sys.argv[1]), sys.argv[2]):
        print(token, flush=True)
