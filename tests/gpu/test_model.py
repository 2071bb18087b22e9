"""examples/decode on small checkpoints, and its benchmark on a small configuration."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

import runtime  # noqa: E402
from benchmarks import model_steps  # noqa: E402
from examples.decode.batch import Batch  # noqa: E402
from examples.decode.config import read_config  # noqa: E402
from examples.decode.weights import read_weights  # noqa: E402
from tests.support.checkpoints import CONFIGS, write_checkpoint, write_config  # noqa: E402
from tests.support.commands import ROOT, run_python  # noqa: E402

TOLERANCES = {torch.bfloat16: 0.04, torch.float16: 0.005}


def loaded(bundle, folder):
    config = read_config(folder / "config.json")
    return runtime.load(bundle), config, read_weights(config, folder, "cuda")


@pytest.mark.parametrize("dtype", TOLERANCES, ids=["bf16", "f16"])
@pytest.mark.parametrize("kind", CONFIGS)
@pytest.mark.parametrize("rows", [4, 5])  # `gemv` takes up to 4
def test_one_graph_gives_the_logits_of_transformers(shipped_bundle, tmp_path, kind, dtype, rows):
    reference, steps = write_checkpoint(tmp_path, kind, dtype).cuda(), 20
    prompts = [torch.randint(300, (length,)).tolist() for length in (1, 15, 120, 1200, 7)[:rows]]
    batch = Batch(*loaded(shipped_bundle, tmp_path), prompts, steps, temperature=1)
    batch.model.cache.fill_(torch.nan)
    batch.read_prompts()
    (graph, logits), found, drawn = batch.capture(), [], []
    for _ in range(steps):
        graph.replay()
        found.append(logits.clone())
        drawn.append(batch.rows.tokens.tolist())
    for row, prompt in enumerate(prompts):
        text = torch.tensor([prompt + [tokens[row] for tokens in drawn[:-1]]], device="cuda")
        expected = reference(text).logits[0, -steps:]
        assert model_steps.relative_error(torch.stack(found)[:, row], expected) < TOLERANCES[dtype]


def test_a_step_has_only_our_kernels_and_pdl_changes_no_bit(shipped_bundle, tmp_path):
    write_checkpoint(tmp_path, "qwen3")
    bundle, config, weights = loaded(shipped_bundle, tmp_path)
    for rows, launches in ((3, 6), (5, 8)):
        spans = model_steps.profile_of(model_steps.our_replay(bundle, config, weights, rows, 200))
        assert len(spans) == launches * config.layers + 4
        assert not model_steps.strangers(spans, bundle)
    text = torch.randint(300, (1, 300), device="cuda")
    chained, apart = (
        model_steps.our_logits(kernels, config, weights, text, 200)
        for kernels in (bundle, runtime.load(shipped_bundle, pdl=False))
    )
    assert torch.equal(chained, apart)


def test_the_command_prints_what_its_seed_draws(shipped_bundle, tmp_path):
    write_checkpoint(tmp_path, "llama")
    prompts = [[5, 6, 7], [9]]
    answers = Batch(*loaded(shipped_bundle, tmp_path), prompts, 12, 0.8, 4).generate(12, set())
    options = "--tokens", 12, "--temperature", 0.8, "--seed", 4
    command = "-m", "examples.decode", shipped_bundle, tmp_path, "w5 w6 w7", "w9", *options
    assert run_python(*command, cwd=ROOT).stdout.splitlines() == [
        " ".join(f"w{token}" for token in prompt + answer)
        for prompt, answer in zip(prompts, answers, strict=True)
    ]


def test_the_benchmark_measures_each_part(shipped_bundle, tmp_path, monkeypatch):
    monkeypatch.delenv("CUDA_DISABLE_JIT")  # The peer needs it.
    model = write_config(tmp_path / "small.json", "qwen3")
    sizes = "--batches", 2, "--contexts", 128, "--attention", "packed", "--modes", "default"
    given = "--bundle", shipped_bundle, "--models", model, *sizes
    report = run_python(ROOT / "benchmarks/model.py", *given).stdout
    for words in ("its own", "are not ours: []", "batch 2, context 128: ours", "cold"):
        assert words in report
