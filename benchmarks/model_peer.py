"""transformers on the example's weights: as the judge of its logits, and compiled as its rival."""

import contextlib
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import linear, scaled_dot_product_attention
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM

from examples.decode.config import Config
from examples.decode.weights import Weights


def model_without_weights(path: Path, config: Config, device: torch.device | str) -> Any:
    given = AutoConfig.for_model(
        **json.loads(path.read_text()) | {"num_hidden_layers": config.layers}
    )
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(given).eval().requires_grad_(False)
    model.model.rotary_emb = type(model.model.rotary_emb)(given).to(device)
    return model


def transformers_model(path: Path, config: Config, weights: Weights) -> Any:
    """It shares the memory of `weights`."""
    model = model_without_weights(path, config, weights.norm.device)
    state = {
        "model.embed_tokens": weights.embedding[: config.vocabulary],
        "model.norm": weights.norm,
        "lm_head": weights.head[: config.vocabulary],
    }
    widths = [heads * config.head_size for heads in (config.heads, *[config.kv_heads] * 2)]
    for index, layer in enumerate(weights.layers):
        parts = {
            "input_layernorm": layer.attention_norm,
            "post_attention_layernorm": layer.mlp_norm,
        }
        for name, part in zip("qkvo", (*layer.qkv.split(widths), layer.out), strict=True):
            parts[f"self_attn.{name}_proj"] = part
        for name, part in zip(("gate", "up"), layer.gate_up.chunk(2), strict=True):
            parts[f"mlp.{name}_proj"] = part
        parts |= {f"self_attn.{name[0]}_norm": part for name, part in layer.qk_norms.items()}
        parts["mlp.down_proj"] = layer.down
        state |= {f"model.layers.{index}.{name}": part for name, part in parts.items()}
    model.load_state_dict({f"{name}.weight": part for name, part in state.items()}, assign=True)
    return model


@contextlib.contextmanager
def in_f32(model: Any) -> Iterator[None]:
    """Each weight is widened only while it is used, so that a large model still fits."""
    narrow = {}

    def widen(module: Any, _: Any) -> None:
        narrow[module], module.weight.data = module.weight.data, module.weight.data.float()

    def restore(module: Any, *_: Any) -> None:
        module.weight.data = narrow.pop(module)

    with contextlib.ExitStack() as hooks:
        for module in model.modules():
            if hasattr(module, "weight"):
                hooks.enter_context(module.register_forward_pre_hook(widen))
                hooks.enter_context(module.register_forward_hook(restore))
        yield


def f32_logits(model: Any, text: torch.Tensor, steps: int) -> torch.Tensor:
    """For each of the last `steps` tokens of the one row of `text`."""
    with in_f32(model):
        return model(text, use_cache=False, logits_to_keep=steps).logits[0]


def decoded_logits(model: Any, text: torch.Tensor, steps: int) -> torch.Tensor:
    """The same in the model's own dtype, one token at a time."""
    cache = model(text[:, :-steps], use_cache=True, logits_to_keep=1).past_key_values
    tokens = text[:, -steps:].split(1, dim=1)
    with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):  # cuDNN compiles each length.
        return torch.cat(
            [model(x, past_key_values=cache, use_cache=True).logits[0] for x in tokens]
        )


def flex(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **__: Any) -> Any:
    def masked(score: Any, batch: Any, head: Any, query: Any, key: Any) -> Any:
        return torch.where(mask[0, 0, 0, key], score, -torch.inf)

    return flex_attention(q, k, v, masked, scale=scaling, enable_gqa=True).transpose(1, 2), None


def cudnn(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **__: Any) -> Any:
    with sdpa_kernel([SDPBackend.CUDNN_ATTENTION, SDPBackend.MATH], set_priority=True):
        out = scaled_dot_product_attention(q, k, v, mask, scale=scaling, enable_gqa=True)
    return out.transpose(1, 2), None


def packed(_: Any, q: Any, k: Any, v: Any, mask: Any, scaling: float, **__: Any) -> Any:
    """The heads of a group pass as the tokens of one head."""
    out = scaled_dot_product_attention(
        q.reshape(*k.shape[:2], -1, q.shape[3]), k, v, mask, scale=scaling
    )
    return out.reshape(q.shape).transpose(1, 2), None


# With a mask, transformers' own "sdpa" may copy the cache for each head of a group. These do not.
for function in (flex, cudnn, packed):
    AttentionInterface.register(f"peer_{function.__name__}", function)


class Joined(torch.nn.Module):
    """Stands in for projections of one input, which are called in turn, with a single product."""

    def __init__(self, *projections: Any) -> None:
        super().__init__()
        self.widths = [len(projection.weight) for projection in projections]
        weight = torch.cat([projection.weight for projection in projections])
        self.weight = torch.nn.Parameter(weight, requires_grad=False)
        self.waiting: list[torch.Tensor] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not self.waiting:
            self.waiting.extend(linear(x, self.weight).split(self.widths, -1))
        return self.waiting.pop(0)


def join_projections(model: Any) -> None:
    """As servers do, and our example. transformers keeps them apart."""
    for layer in model.model.layers:
        heads, mlp = layer.self_attn, layer.mlp
        qkv = Joined(heads.q_proj, heads.k_proj, heads.v_proj)
        heads.q_proj = heads.k_proj = heads.v_proj = qkv
        mlp.gate_proj = mlp.up_proj = Joined(mlp.gate_proj, mlp.up_proj)


class Settings(NamedTuple):
    attention: str  # sdpa, flex, cudnn or packed
    mode: str  # default or max-autotune
    scope: str = "layer"  # which compiles one layer for all, and is ready far sooner; or model
    joined: bool = False
    pdl: bool = False  # between Inductor's own kernels

    def __str__(self) -> str:
        return f"{self.attention}, {self.mode}" + ", PDL" * self.pdl


class StaticLayerCache:
    """As transformers' StaticCache, but the layers share one position, which saves kernels."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor) -> None:
        self.keys, self.values, self.position = keys, values, position

    def update(self, keys: torch.Tensor, values: torch.Tensor, *_: Any, **__: Any) -> Any:
        self.keys.index_copy_(2, self.position, keys)
        self.values.index_copy_(2, self.position, values)
        return self.keys, self.values


class Peer:
    """A greedy step for `rows` sequences, with caches of `room` tokens from `allocate`."""

    def __init__(
        self,
        model: Any,
        config: Config,
        rows: int,
        room: int,
        settings: Settings,
        allocate: Callable[[tuple[int, ...]], torch.Tensor],
    ) -> None:
        self.model, self.settings, like = model, settings, model.lm_head.weight
        self.tokens = torch.randint(config.vocabulary, (rows, 1), device=like.device)
        self.position = torch.zeros(1, dtype=torch.long, device=like.device)
        self.slots = torch.arange(room, device=like.device)
        shape = rows, config.kv_heads, room, config.head_size
        self.caches = [
            StaticLayerCache(allocate(shape), allocate(shape), self.position)
            for _ in range(config.layers)
        ]
        self.step = self.compiled_step()

    def begin(self) -> tuple[torch.Tensor, dict[str, Any]]:
        hidden = self.model.model.embed_tokens(self.tokens)
        return hidden, {
            "attention_mask": (self.slots <= self.position).view(1, 1, 1, -1),
            "position_embeddings": self.model.model.rotary_emb(hidden, self.position[None]),
        }

    @staticmethod
    def run_layer(layer: Any, cache: Any, hidden: torch.Tensor, shared: dict[str, Any]) -> Any:
        return layer(hidden, past_key_values=cache, **shared)

    def end(self, hidden: torch.Tensor) -> torch.Tensor:
        logits = self.model.lm_head(self.model.model.norm(hidden))
        self.tokens.copy_(logits.argmax(-1))
        self.position.add_(1)
        return logits

    def compiled_step(self) -> Callable[[], torch.Tensor]:
        attention, mode, scope, _, pdl = self.settings
        self.model.config._attn_implementation = (
            attention if attention == "sdpa" else f"peer_{attention}"
        )
        for layer in self.model.model.layers:
            layer.self_attn.layer_idx = 0  # Otherwise each layer would be compiled apart.
        mode = "max-autotune-no-cudagraphs" if mode == "max-autotune" else mode
        options = torch._inductor.list_mode_options(mode) | {"triton.enable_pdl": pdl}

        def compiled(function: Any, at_scope: str) -> Any:
            wanted = scope == at_scope
            return (
                torch.compile(function, options=options, fullgraph=True, dynamic=False)
                if wanted
                else function
            )

        begin, run_layer, end = (
            compiled(f, "layer") for f in (self.begin, self.run_layer, self.end)
        )

        def step() -> Any:
            hidden, shared = begin()
            for layer, cache in zip(self.model.model.layers, self.caches, strict=True):
                hidden = run_layer(layer, cache, hidden, shared)
            return end(hidden)

        return compiled(step, "model")

    def capture(self) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        self.step()
        with torch.cuda.graph(graph):
            self.step()
        return graph
