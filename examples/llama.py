"""Swaps the RMSNorm layers of a transformers Llama for ours, and compares logits and speed.

    python -m builder build specs --only rmsnorm
    python examples/llama.py artifacts

The weights are random, so nothing is downloaded. It needs a GPU, torch and transformers 5.
"""

import argparse
import copy
import json
import statistics
import sys
import time

import torch
from transformers import LlamaConfig, LlamaForCausalLM, StaticCache
from transformers.models.llama.modeling_llama import LlamaRMSNorm

import runtime
import runtime.torch

TOKENS = 64
ROUNDS = 7
# bf16 rounding grows with depth, so the swap is judged against the error that was there before.
ALLOWED_GROWTH = 1.5
ROW = "{mode:22}{before:9.1f}{after:9.1f}{error_before:13.1e}{error_after:9.1e}"


class RMSNorm(torch.nn.Module):
    def __init__(self, original, operator):
        super().__init__()
        self.weight = original.weight
        self.eps = original.variance_epsilon
        self.operator = operator

    def forward(self, hidden_states):
        return self.operator(hidden_states, self.weight, eps=self.eps)


def swap_norms(model, operator):
    """Returns how many layers it replaced."""
    names = [name for name, module in model.named_modules() if isinstance(module, LlamaRMSNorm)]
    for name in names:
        model.set_submodule(name, RMSNorm(model.get_submodule(name), operator))
    return len(names)


def make_model(layers, device):
    config = LlamaConfig(
        hidden_size=2048,
        intermediate_size=8192,
        num_hidden_layers=layers,
        num_attention_heads=32,
        num_key_value_heads=8,
        vocab_size=32000,
    )
    with torch.device(device):
        model = LlamaForCausalLM(config).to(torch.bfloat16).eval().requires_grad_(False)
    for module in model.modules():
        if isinstance(module, LlamaRMSNorm):
            module.weight.uniform_(0.5, 1.5)  # Ones would hide a kernel that ignored them.
    return model


class Decoder:
    """Decodes a fixed text. All of its state is on the GPU, so that a graph can replay a step."""

    def __init__(self, model, text):
        self.model, self.text = model, text
        self.cache = StaticCache(config=model.config, max_cache_len=TOKENS)
        self.slots = torch.arange(TOKENS, device=text.device)
        self.position = torch.zeros(1, dtype=torch.long, device=text.device)
        self.step()  # The cache allocates on first use.

    def rewind(self):
        self.cache.reset()
        self.position.zero_()

    def step(self):
        logits = self.model(
            input_ids=self.text.index_select(1, self.position),
            position_ids=self.position.view(1, 1),
            attention_mask=(self.slots <= self.position).view(1, 1, 1, TOKENS),
            past_key_values=self.cache,
            use_cache=True,
        ).logits
        self.position.add_(1)
        return logits

    def decode(self, step):
        self.rewind()
        return torch.cat([step().clone() for _ in range(TOKENS)], dim=1)

    def microseconds_per_token(self, step):
        self.rewind()
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(TOKENS):
            step()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6 / TOKENS

    def in_a_graph(self, step):
        self.rewind()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            for _ in range(3):
                step()
        torch.cuda.current_stream().wait_stream(stream)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=stream):
            logits = step()

        def replay():
            graph.replay()
            return logits

        return replay

    def modes(self):
        compiled = torch.compile(self.step, fullgraph=True, dynamic=False)
        self.decode(compiled)
        return {
            "eager": self.step,
            "compiled": compiled,
            "CUDA graph": self.in_a_graph(self.step),
            "compiled, CUDA graph": self.in_a_graph(compiled),
        }


def relative_error(logits, reference):
    return ((logits.float() - reference.float()).norm() / reference.float().norm()).item()


def compare(before, after):
    text = torch.randint(before.config.vocab_size, (1, TOKENS), device=before.device)
    decoders = {"before": Decoder(before, text), "after": Decoder(after, text)}
    steps = {side: decoder.modes() for side, decoder in decoders.items()}
    reference = copy.deepcopy(before).float()(input_ids=text, use_cache=False).logits
    rows = []
    for mode in steps["before"]:
        row = {"mode": mode}
        times = {side: [] for side in decoders}
        for _ in range(ROUNDS):
            for side, decoder in decoders.items():
                times[side].append(decoder.microseconds_per_token(steps[side][mode]))
        for side, decoder in decoders.items():
            row[side] = statistics.median(times[side])
            row[f"error_{side}"] = relative_error(decoder.decode(steps[side][mode]), reference)
        rows.append(row)
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("bundle", help="the folder of a bundle that has rmsnorm")
    parser.add_argument("--layers", type=int, default=2, choices=range(1, 33), metavar="1..32")
    parser.add_argument("--json", action="store_true", help="report as JSON")
    args = parser.parse_args()
    kernel = runtime.load(args.bundle)["rmsnorm"]
    kernel.select(dtype="bf16", fused=False).preload()

    torch.manual_seed(0)
    torch.backends.cuda.enable_cudnn_sdp(False)  # It would compile a kernel for each new shape.
    before = make_model(args.layers, "cuda")
    after = copy.deepcopy(before)
    swapped = swap_norms(after, runtime.torch.register(kernel))
    with torch.no_grad():
        rows = compare(before, after)

    gpu, limit = torch.cuda.get_device_name(), ALLOWED_GROWTH * rows[0]["error_before"]
    matches = all(row["error_after"] <= limit for row in rows)
    if args.json:
        print(json.dumps({"gpu": gpu, "swapped": swapped, "matches": matches, "modes": rows}))
    else:
        print(f"{gpu}: {args.layers} layers, {swapped} norms swapped")
        print(f"{'':22}{'us per token':>18}{'logits against f32':>22}")
        print(f"{'':22}{'before':>9}{'after':>9}{'before':>13}{'after':>9}")
        for row in rows:
            print(ROW.format(**row))
        print("The logits match." if matches else "The swap made the logits worse.")
    return 0 if matches else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except runtime.Error as error:
        sys.exit(f"error: {error}")
