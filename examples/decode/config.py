"""A model's sizes, from the config.json that transformers writes."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

# What these keys must be, where they are given. Any other value would change the mathematics.
IMPLEMENTED: dict[str, list[Any]] = {
    "model_type": ["llama", "qwen3"],
    "hidden_act": ["silu"],
    "is_causal": [True],
    "attention_bias": [False],
    "mlp_bias": [False],
    "use_sliding_window": [False],
    "quantization_config": [None],
    "auto_map": [None],
    "rope_type": ["default", "llama3"],
    "rope_interleaved": [False],
    "partial_rotary_factor": [1],
    "head_dim": [64, 128],
}
LLAMA3 = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


class InputError(Exception):
    """Something that the user can mend."""


@dataclass(frozen=True)
class Config:
    layers: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    positions: int
    eps: float
    theta: float
    llama3: tuple[float, ...] | None
    qk_norm: bool
    tied: bool
    dtype: torch.dtype

    def cos_sin(self, positions: int) -> torch.Tensor:
        """RoPE's table: for each position its cosines, and then its sines."""
        rates = self.theta ** -(torch.arange(0, self.head_size, 2).double() / self.head_size)
        if self.llama3:  # Slow waves are stretched by `factor`, fast ones are not.
            factor, low, high, trained_on = self.llama3
            kept = ((trained_on * rates / (2 * math.pi) - low) / (high - low)).clamp(0, 1)
            rates = rates * (kept + (1 - kept) / factor)
        angles = torch.outer(torch.arange(positions).double(), rates)
        return torch.cat([angles.cos(), angles.sin()], dim=1).float()


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot be read as JSON: {error}") from error
    if not isinstance(content, dict):
        raise InputError(f"{path}: expected a JSON object, but found {type(content).__name__}")
    return content


def read_config(path: Path) -> Config:
    given = {key: value for key, value in read_json(path).items() if value is not None}
    rope = given.get("rope_scaling") or given.get("rope_parameters") or {}
    if not isinstance(rope, dict):
        raise InputError(f"{path}: RoPE's parameters must be an object, but are {rope!r}")
    # Where RoPE's parameters repeat a key, they win; but not for this one, as in transformers.
    outranked = given.keys() & {"original_max_position_embeddings"}
    rope = {key: value for key, value in rope.items() if value is not None and key not in outranked}
    given = {"model_type": None, "rope_type": rope.get("type", "default")} | given | rope

    def refuse_others() -> None:
        for key, allowed in IMPLEMENTED.items():
            if given.get(key, allowed[0]) not in allowed:
                expected = " or ".join(map(json.dumps, allowed))
                raise InputError(
                    f"{path}: {key} is {json.dumps(given[key])}, but this program implements only "
                    f"{expected}. Use another checkpoint, or run this one with transformers."
                )

    def number(key: str, default: float | None = None, multiple_of: int | None = 1) -> Any:
        value: Any = given.get(key, default)
        kinds, kind = ((int,), "whole number") if multiple_of else ((int, float), "number")
        if type(value) not in kinds or not 0 < value < math.inf:
            raise InputError(f"{path}: {key} must be a positive {kind}, but is {json.dumps(value)}")
        if multiple_of and value % multiple_of:
            raise InputError(f"{path}: {key} must be a multiple of {multiple_of}, but is {value}")
        return value

    refuse_others()
    qwen, heads = given["model_type"] == "qwen3", number("num_attention_heads")
    given["head_dim"] = number("head_dim", 128 if qwen else number("hidden_size") // heads)
    refuse_others()
    kv_heads = number("num_key_value_heads", 32 if qwen else heads)
    scaled = given["rope_type"] == "llama3"
    half = given.get("dtype", given.get("torch_dtype")) == "float16"
    return Config(
        layers=number("num_hidden_layers"),
        hidden=number("hidden_size", multiple_of=8),
        intermediate=number("intermediate_size", multiple_of=8),
        heads=number("num_attention_heads", multiple_of=kv_heads),
        kv_heads=kv_heads,
        head_size=given["head_dim"],
        vocabulary=number("vocab_size"),
        positions=number("max_position_embeddings", 32768 if qwen else 2048),
        eps=number("rms_norm_eps", 1e-6, multiple_of=None),
        theta=number("rope_theta", 10000, multiple_of=None),
        llama3=tuple(number(key, multiple_of=None) for key in LLAMA3) if scaled else None,
        qk_norm=qwen,
        tied=bool(given.get("tie_word_embeddings")),
        dtype=torch.float16 if half else torch.bfloat16,
    )
