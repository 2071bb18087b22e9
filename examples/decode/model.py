"""A step of the model, as calls to a bundle's kernels. torch only holds the memory."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from .config import Config
from .weights import Weights

PAGE = 16  # tokens


@dataclass
class Rows:
    """One token for each row. Several rows may be tokens of one sequence, and share its pages."""

    tokens: torch.Tensor
    lengths: torch.Tensor  # of the sequence, up to and with this token
    page_table: torch.Tensor


class Model:
    def __init__(
        self, bundle: Mapping[str, Any], config: Config, weights: Weights, pages: int, longest: int
    ) -> None:
        self.config, self.weights, self.device = config, weights, weights.norm.device
        # No kernel writes a weight, so each may fetch its own while earlier kernels still run.
        self.rmsnorm = bundle["rmsnorm"].select(early_weight=True)
        self.gemm = bundle["gemm"].select(early_weight=True)
        self.gemm_swiglu = bundle["gemm_swiglu"].select(early_weight=True)
        self.embedding, self.rope_and_cache = bundle["embedding"], bundle["rope_and_cache"]
        self.paged_attention, self.sample = bundle["paged_attention"], bundle["sample"]
        self.cos_sin = config.cos_sin(longest).to(self.device)
        self.cache = self.empty(config.layers, 2, pages, PAGE, config.kv_heads, config.head_size)

    def empty(self, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor:
        return torch.empty(shape, dtype=dtype or self.config.dtype, device=self.device)

    def forward(self, rows: Rows) -> torch.Tensor:
        """Adds the rows' tokens to the cache, and gives their last hidden states."""
        config, layers, m = self.config, self.weights.layers, len(rows.tokens)
        residual, x, change = (self.empty(m, config.hidden) for _ in range(3))
        qkv = self.empty(m, config.heads + 2 * config.kv_heads, config.head_size)
        q, attended = (self.empty(m, config.heads, config.head_size) for _ in range(2))
        gated = self.empty(m, config.intermediate)
        add = {"residual": residual, "residual_out": residual, "eps": config.eps}
        next_norms = [layer.attention_norm for layer in layers[1:]] + [self.weights.norm]

        self.embedding(rows.tokens, self.weights.embedding, residual)
        self.rmsnorm(residual, layers[0].attention_norm, x, eps=config.eps)
        for layer, (keys, values), next_norm in zip(layers, self.cache, next_norms, strict=True):
            cache = keys, values, rows.page_table, rows.lengths
            self.gemm(x, layer.qkv, qkv.flatten(1))
            self.rope_and_cache(qkv, self.cos_sin, *cache, q, **layer.qk_norms, eps=config.eps)
            self.paged_attention(q, *cache, attended)
            self.gemm(attended.flatten(1), layer.out, change)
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
