"""Generates text with a Llama or Qwen3 model whose every GPU kernel comes from a bundle."""
