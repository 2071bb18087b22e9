"""examples/decode with no GPU: its wiring on stand-ins for the kernels, and its refusals."""

import json
import re
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from examples.decode import batch as batches
from examples.decode.__main__ import read_tokenizer
from examples.decode.batch import Batch, check_prompts
from examples.decode.config import InputError, read_config
from examples.decode.weights import read_weights
from tests.support import decoding as exact
from tests.support.checkpoints import CONFIGS, write_checkpoint, write_config
from tests.support.commands import ROOT, run_python


def embedding(tokens, table, out):
    out.copy_(table[tokens])


def rmsnorm(x, weight, out, eps, residual=None, residual_out=None):
    total = x if residual is None else residual_out.copy_(x + residual)
    out.copy_(exact.normalised(total, weight, eps))


def gemm(a, b, out):
    out.copy_(a.double() @ b.double().T)


def gemm_swiglu(a, b, out):
    gate, up = (a.double() @ b.double().T).chunk(2, 1)
    out.copy_(torch.nn.functional.silu(gate) * up)


def _rows(a, norm_weight, eps):
    assert len(a) <= 4 and a.shape[1] % 64 == 0
    return a if norm_weight is None else exact.normalised(a, norm_weight, eps)


def gemv(a, b, out, residual=0, norm_weight=None, eps=1e-6):
    out.copy_(_rows(a, norm_weight, eps).double() @ b.double().T + residual)


def gemv_swiglu(a, b, out, norm_weight=None, eps=1e-6):
    gemm_swiglu(_rows(a, norm_weight, eps), b, out)


def rope_and_cache(qkv, cos_sin, k, v, table, lengths, q, **norms):
    results = exact.rope_and_cache(qkv, cos_sin, k, v, table, lengths, **norms)
    for target, result in zip((q, k, v), results, strict=True):
        target.copy_(result)


def paged_attention(q, k, v, table, lengths, out):
    out.copy_(exact.attention(q, k, v, table, lengths))


def sample(logits, temperatures, seeds, lengths, tokens, advance):
    scores = exact.noisy_scores(logits, temperatures, seeds, lengths)
    tokens.copy_(torch.where(scores.isnan().any(1), -1, scores.argmax(1)))
    lengths += advance


PRODUCTS = gemm, gemm_swiglu, gemv, gemv_swiglu
STAND_INS = {
    kernel.__name__: kernel
    for kernel in (embedding, rmsnorm, *PRODUCTS, rope_and_cache, paged_attention, sample)
}
for stand_in in STAND_INS.values():
    stand_in.select = lambda early_weight, same=stand_in: same


@pytest.fixture(autouse=True)
def _graphs_on_the_cpu(monkeypatch):
    monkeypatch.setattr(Batch, "capture", lambda self: (SimpleNamespace(replay=self.step), None))


def loaded(folder):
    config = read_config(folder / "config.json")
    return STAND_INS, config, read_weights(config, folder, "cpu")


@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("width", [320, 264])  # `gemv` takes only the first
def test_the_logits_are_those_of_transformers(tmp_path, monkeypatch, kind, width):
    monkeypatch.setattr(batches, "MOST_ROWS", 50)
    reference = write_checkpoint(tmp_path, kind, torch.float16, intermediate_size=width)
    texts = [torch.randint(300, (length,)).tolist() for length in (1, 15, 90)]
    batch = Batch(*loaded(tmp_path), [list(text) for text in texts], 3)
    batch.model.cache.fill_(torch.nan)
    batch.read_prompts()
    for _ in range(3):
        for text, logits, token in zip(texts, batch.step(), batch.rows.tokens, strict=True):
            expected = reference(torch.tensor([text])).logits[0, -1]
            assert (logits - expected).norm() < 0.005 * expected.norm()
            text.append(int(token))


def test_each_answer_ends_at_its_own_stop(tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    given = *loaded(tmp_path), [[1, 2], [3]], 6
    first, second = Batch(*given).generate(6, set())
    assert len(first) == len(second) == 6 and first[2] not in first[:2] + second
    assert Batch(*given).generate(6, {first[2]}) == [first[:2], second]


def test_logits_that_are_nan_stop_the_program(tmp_path):
    write_checkpoint(tmp_path, "llama")
    *rest, weights = loaded(tmp_path)
    weights.norm[0] = torch.nan
    with pytest.raises(InputError, match="prompt 1 got logits that are NaN"):
        Batch(*rest, weights, [[1]], 2).generate(2, set())


def test_both_ways_of_writing_a_config_agree(tmp_path):
    write_checkpoint(tmp_path, "llama")
    older = write_config(tmp_path / "older.json", "llama")
    assert read_config(older) == read_config(tmp_path / "config.json")


@pytest.mark.parametrize(
    "changes",
    [
        {"original_max_position_embeddings": 16},
        {"rope_scaling": {"rope_type": "default", "rope_theta": 50.0}},
        {"rope_scaling": {"rope_type": "default", "partial_rotary_factor": None}},
    ],
)
def test_rope_turns_as_in_transformers_wherever_its_keys_stand(tmp_path, changes):
    config = read_config(write_config(tmp_path / "config.json", "llama", **changes))
    rates = LlamaRotaryEmbedding(AutoConfig.from_pretrained(tmp_path)).inv_freq
    torch.testing.assert_close(config.cos_sin(2)[1, 32:], rates.sin(), atol=0, rtol=1e-5)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (
            {"model_type": "qwen2"},
            'model_type is "qwen2", but this program implements only "llama"',
        ),
        ({"model_type": None}, "model_type is null"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"is_causal": False}, "is_causal is false"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"quantization_config": {"bits": 4}}, "quantization_config"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, 'rope_type is "linear"'),
        ({"rope_scaling": None, "rope_parameters": {"rope_type": "yarn"}}, 'rope_type is "yarn"'),
        ({"rope_scaling": {"rope_type": "llama3"}}, "factor must be a positive number"),
        ({"rope_scaling": "llama3"}, "must be an object"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"hidden_size": 240}, "head_dim is 80, but this program implements only 64 or 128"),
        ({"num_key_value_heads": 2}, "num_attention_heads must be a multiple of 2, but is 3"),
        ({"intermediate_size": 100}, "intermediate_size must be a multiple of 8"),
        ({"vocab_size": "301"}, 'vocab_size must be a positive whole number, but is "301"'),
    ],
)
def test_a_config_that_is_not_implemented_is_refused(tmp_path, changes, words):
    with pytest.raises(InputError, match=re.escape(words)):
        read_config(write_config(tmp_path / "config.json", "llama", **changes))


@pytest.mark.parametrize(
    ("name", "tensor", "words"),
    [
        ("model.norm.weight", None, "has no model.norm.weight"),
        ("model.norm.weight", torch.ones(8), r"of \[192\] in 16 bits or more, but it is \[8\]"),
        ("model.norm.weight", torch.ones(192, dtype=torch.int8), "torch.int8"),
        ("model.norm.bias", torch.ones(192), "no use for model.norm.bias"),
    ],
)
def test_weights_that_disagree_with_the_config_are_refused(tmp_path, name, tensor, words):
    write_checkpoint(tmp_path, "llama")
    tensors = {}
    for shard in tmp_path.glob("*.safetensors"):
        tensors |= load_file(shard)
        shard.unlink()
    tensors = {key: x for key, x in (tensors | {name: tensor}).items() if x is not None}
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(InputError, match=words):
        loaded(tmp_path)


def test_files_left_from_an_earlier_save_are_not_read(tmp_path):
    reference = write_checkpoint(tmp_path, "llama")
    for name in ("model-00009-of-00009", "model_old"):
        save_file({"model.norm.weight": torch.zeros(192)}, tmp_path / f"{name}.safetensors")
    assert torch.equal(loaded(tmp_path)[2].norm.float(), reference.model.norm.weight)


@pytest.mark.parametrize("stop", [2.0, [[2]], "<|im_end|>"])
def test_a_stop_that_is_no_token_is_refused(tmp_path, stop):
    write_checkpoint(tmp_path, "llama")
    write_config(tmp_path / "config.json", "llama", eos_token_id=stop)
    with pytest.raises(InputError, match="eos_token_id must be a whole number"):
        read_tokenizer(tmp_path)


def test_a_shard_that_was_cut_short_is_named(tmp_path):
    write_checkpoint(tmp_path, "llama")
    shard = min(tmp_path.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.raises(InputError, match=f"{shard.name}: cannot be read"):
        loaded(tmp_path)


@pytest.mark.parametrize(
    ("prompts", "words"),
    [
        ([[1], []], "prompt 2 has no tokens"),
        ([[301]], "knows only 301"),
        ([[1] * 2040], "takes 2048 in all"),
        ([[1]] * 513, "expected 1 to 512 prompts"),
    ],
)
def test_prompts_that_cannot_be_served_are_refused(tmp_path, prompts, words):
    config = read_config(write_config(tmp_path / "config.json", "llama"))
    with pytest.raises(InputError, match=words):
        check_prompts(config, prompts, 9)


def test_the_command_reports_a_mistake_in_one_line(tmp_path, shipped_bundle):
    (tmp_path / "config.json").write_text(json.dumps(CONFIGS["qwen3"]))
    command = "-m", "examples.decode", shipped_bundle, tmp_path, "hello"
    (line,) = run_python(*command, status=1, cwd=ROOT).stderr.splitlines()
    assert line.startswith(f"error: {tmp_path / 'tokenizer.json'}: cannot be read")


def test_the_stand_in_for_the_noise_gives_philox_its_published_answer():
    words = exact.philox((0xFFFFFFFF,) * 2, (0xFFFFFFFF,) * 4)
    assert words.tolist() == [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]
