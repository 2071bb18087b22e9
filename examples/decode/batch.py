"""Sequences that are generated together, by replaying one CUDA graph."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch

from .config import Config, InputError
from .model import PAGE, Model, Rows
from .weights import Weights

MOST_ROWS = 512  # that go through the model at once


def check_prompts(config: Config, prompts: Sequence[Sequence[int]], steps: int) -> None:
    if not 1 <= len(prompts) <= MOST_ROWS:
        raise InputError(f"expected 1 to {MOST_ROWS} prompts, but got {len(prompts)}")
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise InputError(f"prompt {number} has no tokens. Give it some text.")
        if not 0 <= min(prompt) <= max(prompt) < config.vocabulary:
            raise InputError(
                f"prompt {number} has tokens from {min(prompt)} to {max(prompt)}, but the model "
                f"knows only {config.vocabulary}. Use the model's own tokenizer."
            )
        if len(prompt) + steps > config.positions:
            raise InputError(
                f"prompt {number} has {len(prompt)} tokens and {steps} are to follow, but the "
                f"model takes {config.positions} in all. Shorten it, or ask for fewer."
            )


class Batch:
    """Has room for `steps` more tokens of each prompt. Prompt i draws with `seed + i`."""

    def __init__(
        self,
        bundle: Mapping[str, Any],
        config: Config,
        weights: Weights,
        prompts: Sequence[Sequence[int]],
        steps: int,
        temperature: float = 0,
        seed: int = 0,
    ) -> None:
        check_prompts(config, prompts, steps)
        needs = torch.tensor([-(-(len(prompt) + steps) // PAGE) for prompt in prompts])
        entries = torch.arange(int(needs.max()))
        firsts = needs.cumsum(0) - needs
        self.page_table = torch.where(entries < needs[:, None], firsts[:, None] + entries, -1).int()
        self.model = Model(bundle, config, weights, int(needs.sum()), len(entries) * PAGE)
        self.prompts, on_gpu = prompts, partial(torch.tensor, device=self.model.device)
        self.rows = self.as_rows([(row, len(prompt) - 1) for row, prompt in enumerate(prompts)])
        self.temperatures = on_gpu([temperature] * len(prompts), dtype=torch.float32)
        self.seeds = on_gpu([seed + row for row in range(len(prompts))])

    def as_rows(self, places: list[tuple[int, int]]) -> Rows:
        """For tokens of the prompts, each given by its prompt and its position."""
        on_gpu = partial(torch.tensor, dtype=torch.int32, device=self.model.device)
        return Rows(
            on_gpu([self.prompts[row][at] for row, at in places]),
            on_gpu([at + 1 for _, at in places]),
            self.page_table[[row for row, _ in places]].to(self.model.device),
        )

    def read_prompts(self) -> None:
        """Caches all but each prompt's last token, which the first step takes."""
        places = [(row, at) for row, text in enumerate(self.prompts) for at in range(len(text) - 1)]
        for start in range(0, len(places), MOST_ROWS):
            self.model.forward(self.as_rows(places[start : start + MOST_ROWS]))

    def step(self) -> torch.Tensor:
        return self.model.step(self.rows, self.temperatures, self.seeds)

    def capture(self) -> tuple[torch.cuda.CUDAGraph, torch.Tensor]:
        """A graph of one step, and where it leaves its logits."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            logits = self.step()
        return graph, logits

    def generate(self, steps: int, stops: set[int]) -> list[list[int]]:
        """Each prompt's next tokens, up to one of `stops`."""
        self.read_prompts()
        graph, _ = self.capture()
        answers: list[list[int]] = [[] for _ in self.prompts]
        going = set(range(len(answers)))
        while going and steps:
            graph.replay()
            steps, tokens = steps - 1, self.rows.tokens.tolist()
            going = {row for row in going if tokens[row] not in stops}
            for row in going:
                if tokens[row] < 0:
                    raise InputError(
                        f"prompt {row + 1} got logits that are NaN. Check the weights; and if they "
                        "are float16, which overflows sooner, set the config's dtype to bfloat16."
                    )
                answers[row].append(tokens[row])
        return answers
