"""A model's weights, read or made up under transformers' names, and fused for the kernels."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from .config import Config, InputError, read_json

# Gives the tensor of a name and a shape.
Source = Callable[[str, tuple[int, ...]], torch.Tensor]


@dataclass
class Layer:
    attention_norm: torch.Tensor
    qkv: torch.Tensor
    qk_norms: dict[str, torch.Tensor]  # as keywords of rope_and_cache
    out: torch.Tensor
    mlp_norm: torch.Tensor
    gate_up: torch.Tensor
    down: torch.Tensor


@dataclass
class Weights:
    embedding: torch.Tensor
    layers: list[Layer]
    norm: torch.Tensor
    head: torch.Tensor


def assemble(config: Config, source: Source) -> Weights:
    hidden, inner, size = config.hidden, config.intermediate, config.head_size

    def get(name: str, *shape: int) -> torch.Tensor:
        return source(f"{name}.weight", shape).to(config.dtype)

    def by_token(name: str) -> torch.Tensor:
        table, missing = get(name, config.vocabulary, hidden), -config.vocabulary % 8
        # A GEMM's width is a multiple of 8.
        return torch.cat([table, table.new_zeros(missing, hidden)]) if missing else table

    def layer(at: str) -> Layer:
        heads = {"q": config.heads, "k": config.kv_heads, "v": config.kv_heads}
        normed = "qk" if config.qk_norm else ""
        return Layer(
            get(f"{at}.input_layernorm", hidden),
            torch.cat([get(f"{at}.self_attn.{x}_proj", heads[x] * size, hidden) for x in "qkv"]),
            {f"{x}_weight": get(f"{at}.self_attn.{x}_norm", size) for x in normed},
            get(f"{at}.self_attn.o_proj", hidden, config.heads * size),
            get(f"{at}.post_attention_layernorm", hidden),
            torch.cat([get(f"{at}.mlp.{x}_proj", inner, hidden) for x in ("gate", "up")]),
            get(f"{at}.mlp.down_proj", hidden, inner),
        )

    embedding = by_token("model.embed_tokens")
    layers = [layer(f"model.layers.{index}") for index in range(config.layers)]
    head = embedding if config.tied else by_token("lm_head")
    return Weights(embedding, layers, get("model.norm", hidden), head)


def random_source(device: str) -> Source:
    def make(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
        tensor = torch.empty(shape, device=device)
        if len(shape) == 1:
            return tensor.uniform_(0.5, 1.5, generator=generator)
        return tensor.normal_(0, 0.02, generator=generator)

    return make


def weight_files(folder: Path) -> list[Path]:
    """Those that transformers reads. Others may be left from an earlier save."""
    whole, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
    if whole.exists() or not index.exists():
        return [whole]
    shards = read_json(index).get("weight_map")
    if not isinstance(shards, dict):
        raise InputError(f"{index}: weight_map must be an object. Download it again.")
    return sorted({folder / str(name) for name in shards.values()})


def read_weights(config: Config, folder: Path, device: str) -> Weights:
    unread: dict[str, Any] = {}
    for path in weight_files(folder):
        try:
            file: Any = safe_open(path, framework="pt", device=device)
        except (SafetensorError, OSError) as error:
            raise InputError(f"{path}: cannot be read: {error}. Download it again.") from error
        names = file.keys()
        unread |= {name: file for name in names if not name.endswith("rotary_emb.inv_freq")}

    def read(name: str, shape: tuple[int, ...]) -> torch.Tensor:
        if name not in unread:
            raise InputError(
                f"{folder}: the checkpoint has no {name}. Download all of it, or name its "
                "config.json for random weights."
            )
        tensor: torch.Tensor = unread.pop(name).get_tensor(name)
        if tensor.shape != shape or not tensor.is_floating_point() or tensor.itemsize < 2:
            raise InputError(
                f"{folder}: config.json calls for {name} of {list(shape)} in 16 bits or more, but "
                f"it is {list(tensor.shape)} in {tensor.dtype}. Use the checkpoint's own config."
            )
        return tensor

    # A tied checkpoint may store its head all the same.
    weights = assemble(replace(config, tied=config.tied and "lm_head.weight" not in unread), read)
    if unread:
        raise InputError(
            f"{folder}: this program has no use for {min(unread)}, so its results would be wrong. "
            "Run this checkpoint with transformers."
        )
    return weights
