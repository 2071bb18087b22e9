"""Continues each prompt with a Llama or Qwen3 model, and compiles nothing to do so."""

import argparse
import sys
from pathlib import Path

import torch
from tokenizers import Tokenizer

import runtime

from .batch import Batch, check_prompts
from .config import InputError, read_config, read_json
from .weights import assemble, random_source, read_weights


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m examples.decode", description=__doc__)
    add = parser.add_argument
    add("bundle", help="a bundle's folder, or the name of one that a wheel installed")
    add("model", type=Path, help="a Hugging Face folder; or a config.json, for random weights")
    add("prompts", nargs="+", metavar="prompt")
    add("--tokens", type=int, default=64, help="the most to add to each prompt (64)")
    add("--temperature", type=float, default=0, help="0, the default, takes the likeliest token")
    add("--seed", type=int, default=0)
    args = parser.parse_args()
    for name, least, limit in (("tokens", 1, 2**24), ("temperature", 0, 10**6), ("seed", 0, 2**62)):
        if not least <= (value := getattr(args, name)) < limit:
            parser.error(f"--{name} must be from {least} to below {limit}, not {value}")
    return args


def read_tokenizer(folder: Path) -> tuple[Tokenizer, set[int]]:
    """With the tokens that end an answer."""
    path = folder / "tokenizer.json"
    try:
        tokenizer = Tokenizer.from_file(str(path))
    except Exception as error:  # It raises no narrower class.
        raise InputError(f"{path}: cannot be read: {error}. Download it again.") from error
    tokenizer.no_truncation()
    tokenizer.no_padding()
    stops: set[int] = set()
    for path in (folder / "config.json", folder / "generation_config.json"):
        given = read_json(path).get("eos_token_id") if path.exists() else None
        tokens = [] if given is None else given if isinstance(given, list) else [given]
        if any(type(token) is not int for token in tokens):
            raise InputError(
                f"{path}: eos_token_id must be a whole number or a list of them, but is {given!r}"
            )
        stops.update(tokens)
    return tokenizer, stops


def main(args: argparse.Namespace) -> None:
    installed = args.bundle.isidentifier() and not Path(args.bundle).exists()
    bundle = (runtime.load_package if installed else runtime.load)(args.bundle)
    trained = args.model.is_dir()
    config = read_config(args.model / "config.json" if trained else args.model)
    if trained:
        tokenizer, stops = read_tokenizer(args.model)
        prompts = [tokenizer.encode(text).ids for text in args.prompts]
    else:  # Random weights know no words, so bytes go in and numbers come out.
        prompts, stops = [list(text.encode()) for text in args.prompts], set()
    check_prompts(config, prompts, args.tokens)
    if not torch.cuda.is_available():
        raise InputError("torch finds no GPU. Run this on an H100 or H200, with a CUDA torch.")

    if trained:
        weights = read_weights(config, args.model, "cuda")
    else:
        weights = assemble(config, random_source("cuda"))
    batch = Batch(bundle, config, weights, prompts, args.tokens, args.temperature, args.seed)
    answers = batch.generate(args.tokens, stops)
    for text, prompt, answer in zip(args.prompts, prompts, answers, strict=True):
        print(tokenizer.decode(prompt + answer) if trained else f"{text} {answer}", flush=True)


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (InputError, runtime.Error, torch.OutOfMemoryError) as error:
        sys.exit(f"error: {error}")
