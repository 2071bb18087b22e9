"""The peer of benchmarks/model.py does the whole work of a step, with each of its settings."""

import pytest

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")

from benchmarks import model_peer  # noqa: E402
from examples.decode.config import read_config  # noqa: E402
from examples.decode.weights import read_weights  # noqa: E402
from tests.support.checkpoints import CONFIGS, write_checkpoint  # noqa: E402


@pytest.mark.parametrize("joined", [False, True], ids=["apart", "joined"])
@pytest.mark.parametrize("attention", ["cudnn", "packed", "sdpa"])
@pytest.mark.parametrize("kind", CONFIGS)
def test_it_gives_the_logits_of_transformers(tmp_path, kind, attention, joined):
    reference, path = write_checkpoint(tmp_path, kind), tmp_path / "config.json"
    config, text = read_config(path), torch.randint(300, (2, 5))
    model = model_peer.transformers_model(path, config, read_weights(config, tmp_path, "cpu"))
    if joined:
        model_peer.join_projections(model)
    settings = model_peer.Settings(attention, "default", "model", joined)
    peer, found = model_peer.Peer(model.float(), config, 2, 8, settings, torch.randn), []
    with torch.compiler.set_stance("force_eager"):
        for tokens in text.split(1, dim=1):
            peer.tokens.copy_(tokens)
            found.append(peer.step())
    torch.testing.assert_close(torch.cat(found, 1), reference(text).logits, atol=1e-4, rtol=1e-4)
