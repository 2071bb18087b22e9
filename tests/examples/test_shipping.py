"""Runs docs/guides/model.md up to the point where it needs a GPU."""

import shlex
import shutil
import subprocess
import sys

import yaml

import runtime
from examples.decode.config import read_config
from examples.decode.record import record
from tests.support.commands import ROOT
from tests.support.docs import code_blocks, shell_environment

# To keep the build short. `pack` is still left with variants that the model has no use for.
NARROWED = {
    "gemm/gemm.yaml": "dtype == bf16 and early_weight and not biased",
    "gemm/gemm_swiglu.yaml": "dtype == bf16 and early_weight",
    "decode/gemv.yaml": "dtype == bf16 and early_weight",
    "decode/gemv_swiglu.yaml": "dtype == bf16 and early_weight",
    "rmsnorm/rmsnorm.yaml": "dtype == bf16 and early_weight and hidden in [2048, 4096]",
}


def test_the_wheel_has_what_the_model_needs_and_no_more(tmp_path, monkeypatch):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    shutil.copytree(ROOT / "specs", tmp_path / "specs")
    for name, condition in NARROWED.items():
        spec = yaml.safe_load((ROOT / "specs" / name).read_text())
        own = spec.get("default_build", [])
        spec["default_build"] = [*([own] if isinstance(own, str) else own), condition]
        (tmp_path / "specs" / name).write_text(yaml.safe_dump(spec, sort_keys=False))
    pip = f'pip() {{ {shlex.quote(sys.executable)} -m pip "$@" --no-index --target site; }}\n'
    script = pip + "".join(code_blocks("docs/guides/model.md", "sh"))
    variables = shell_environment() | {"CUDA_VISIBLE_DEVICES": ""}
    variables["PYTHONPATH"] += f":{tmp_path / 'site'}"
    result = subprocess.run(
        ["bash", "-euc", script], cwd=tmp_path, env=variables, capture_output=True, text=True
    )
    assert result.stderr.splitlines()[-1].startswith("error: torch finds no GPU"), result.stderr

    monkeypatch.syspath_prepend(tmp_path / "site")
    monkeypatch.setattr("examples.decode.record.MOST_ROWS", 2)
    shipped = runtime.load_package("llama_kernels")
    assert record(shipped, read_config(ROOT / "examples/decode/llama-3.2-1b.json"))
    (rope,) = shipped["rope_and_cache"].variants
    assert rope.params == {"dtype": "bf16", "head_size": 64, "normed": False}
    assert {variant.params["hidden"] for variant in shipped["rmsnorm"].variants} == {2048}
