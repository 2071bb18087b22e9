"""A step of the model, as calls to a bundle's kernels. torch only holds the memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .config import Config
from .weights import Layer, Weights

PAGE = 16  # tokens


@dataclass
class Rows:
    """One token for each row. Several rows may be tokens of one sequence, and share its pages."""

    tokens: torch.Tensor
    lengths: torch.Tensor  # of the sequence, up to and with this token
    page_table: torch.Tensor


def most_gemv_rows(config: Config) -> int:
    """By that kernel's limits on K."""
    widths = config.hidden, config.heads * config.head_size, config.intermediate
    return min(0 if k % 64 or k > 2**15 else min(4, 49152 // k) for k in widths)


class Model:
    def __init__(
        self, bundle: Mapping[str, Any], config: Config, weights: Weights, pages: int, longest: int
    ) -> None:
        self.config, self.weights, self.device = config, weights, weights.norm.device
        # No kernel writes a weight, so each may fetch its own while earlier kernels still run.
        self.rmsnorm, self.gemm, self.gemm_swiglu, self.gemv, self.gemv_swiglu = (
            bundle[name].select(early_weight=True)
            for name in ("rmsnorm", "gemm", "gemm_swiglu", "gemv", "gemv_swiglu")
        )
        self.gemv_rows = most_gemv_rows(config)
        self.embedding, self.rope_and_cache = bundle["embedding"], bundle["rope_and_cache"]
        self.paged_attention, self.sample = bundle["paged_attention"], bundle["sample"]
        self.cos_sin = config.cos_sin(longest).to(self.device)
        self.cache = self.empty(config.layers, 2, pages, PAGE, config.kv_heads, config.head_size)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.config.dtype, device=self.device)

    def forward(self, rows: Rows) -> torch.Tensor:
        """Adds the rows' tokens to the cache, and gives their last hidden states."""
        config, m, eps = self.config, len(rows.tokens), self.config.eps
        residual, x, change = (self.empty(m, config.hidden) for _ in range(3))
        qkv = self.empty(m, config.heads + 2 * config.kv_heads, config.head_size)
        q, attended = (self.empty(m, config.heads, config.head_size) for _ in range(2))
        gated, layers = self.empty(m, config.intermediate), self.weights.layers

        def attend(layer: Layer, keys_and_values: torch.Tensor) -> torch.Tensor:
            cache = *keys_and_values, rows.page_table, rows.lengths
            self.rope_and_cache(qkv, self.cos_sin, *cache, q, **layer.qk_norms, eps=eps)
            self.paged_attention(q, *cache, attended)
            return attended.flatten(1)

        self.embedding(rows.tokens, self.weights.embedding, residual)
        if m <= self.gemv_rows:  # The norms and the additions need no launches of their own.
            for layer, cache in zip(layers, self.cache, strict=True):
                norm = {"norm_weight": layer.attention_norm, "eps": eps}
                self.gemv(residual, layer.qkv, qkv.flatten(1), **norm)
                self.gemv(attend(layer, cache), layer.out, residual, residual=residual)
                self.gemv_swiglu(residual, layer.gate_up, gated, layer.mlp_norm, eps=eps)
                self.gemv(gated, layer.down, residual, residual=residual)
            self.rmsnorm(residual, self.weights.norm, x, eps=eps)
            return x

        add = {"residual": residual, "residual_out": residual, "eps": eps}
        next_norms = [layer.attention_norm for layer in layers[1:]] + [self.weights.norm]
        self.rmsnorm(residual, layers[0].attention_norm, x, eps=eps)
        for layer, cache, next_norm in zip(layers, self.cache, next_norms, strict=True):
            self.gemm(x, layer.qkv, qkv.flatten(1))
            self.gemm(attend(layer, cache), layer.out, change)
            self.rmsnorm(change, layer.mlp_norm, x, **add)
            self.gemm_swiglu(x, layer.gate_up, gated)
            self.gemm(gated, layer.down, change)
            self.rmsnorm(change, next_norm, x, **add)
        return x

    def step(self, rows: Rows, temperatures: torch.Tensor, seeds: torch.Tensor) -> torch.Tensor:
        """Moves each row on to its next token, and gives the logits that this was drawn from."""
        padded = self.empty(len(rows.tokens), len(self.weights.head), dtype=torch.float32)
        self.gemm(self.forward(rows), self.weights.head, padded)
        logits = padded[:, : self.config.vocabulary]
        self.sample(logits, temperatures, seeds, rows.lengths, rows.tokens, advance=1)
        return logits
