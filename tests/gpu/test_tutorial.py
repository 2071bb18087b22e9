"""The tutorial's call, as it is written."""

from tests.docs.tutorial import gpu_call


def test_the_kernel_agrees_with_torch(prebuilt, tmp_path, monkeypatch):
    (tmp_path / "artifacts").symlink_to(prebuilt("tutorial").resolve())
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(gpu_call(), names)
    assert (names["out"].float() - names["expected"]).abs().max() < 0.1
