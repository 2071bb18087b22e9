"""Small checkpoints that transformers writes, for the tests of examples/decode."""

import json

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 192,
    "intermediate_size": 320,
    "max_position_embeddings": 2048,
    "initializer_range": 0.08,
    "bos_token_id": None,
    "eos_token_id": None,
}
# Trained on so short a context that each of the three bands of the scaling has some waves.
SCALING = {"rope_type": "llama3", "factor": 8.0, "original_max_position_embeddings": 64}
CONFIGS = {
    "llama": {
        "model_type": "llama",
        "num_attention_heads": 3,
        "num_key_value_heads": 1,
        "vocab_size": 301,
        "tie_word_embeddings": True,
        "rope_theta": 500.0,
        "rope_scaling": SCALING | {"low_freq_factor": 1.0, "high_freq_factor": 4.0},
        **SIZES,
    },
    "qwen3": {
        "model_type": "qwen3",
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "vocab_size": 304,
        "rms_norm_eps": 1e-3,
        "rope_theta": 1e6,
        **SIZES,
    },
}


def write_config(path, kind, **changes):
    path.write_text(json.dumps(CONFIGS[kind] | changes))
    return path


def write_checkpoint(folder, kind, dtype=torch.bfloat16, **changes):
    """In several shards, with a tokenizer whose words are w0, w1 and so on. Gives it in f32."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**json.loads(json.dumps(CONFIGS[kind] | changes)))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).requires_grad_(False)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.uniform_(0.5, 1.5)  # Ones would hide a norm that had another's weight.
    model.save_pretrained(folder, max_shard_size="500KB")
    words = {f"w{token}": token for token in range(config.vocab_size)}
    tokenizer = Tokenizer(models.WordLevel(words, unk_token="w0"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).requires_grad_(False)
