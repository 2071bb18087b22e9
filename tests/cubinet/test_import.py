"""`import cubinet` gives the runtime, whatever the application calls its own modules."""

import itertools

import pytest

from tests.support.commands import run_script, write_files

LAUNCH = """
from tests.support.recording_driver import RecordingDriver
driver, bundle = RecordingDriver(), cubinet.load(sys.argv[1])
bundle["control"](cubinet.Tensor(4096, "i32", (4,)), 1, stream=0)
assert driver.launches() and bundle.evaluator == "native"
"""


@pytest.mark.parametrize(
    "imports",
    [
        *map("; ".join, itertools.permutations(["import runtime", "import cubinet"])),
        "import cubinet; cubinet.load; import runtime",
        "from cubinet.tuning import tune; import runtime.collectives, cubinet",
        "from runtime.collectives import TorchGroup; import cubinet.tuning, runtime",
    ],
)
def test_both_names_give_the_same_objects(imports):
    run_script(f"""
        {imports}
        import pickle, sys
        import cubinet.collectives, cubinet.tuning, runtime.collectives, runtime.tuning
        from cubinet import *
        assert cubinet.__version__ == runtime.__version__
        assert set(dir(cubinet)) > set(runtime.__all__)
        for name in runtime.__all__:
            assert getattr(cubinet, name) is getattr(runtime, name) is globals()[name], name
        assert cubinet.tuning is runtime.tuning and cubinet.collectives is runtime.collectives
        assert type(pickle.loads(pickle.dumps(Tensor(16, "f32", (1,))))) is Tensor
        modules = {{m for name, m in sys.modules.items() if name.endswith("._errors")}}
        assert len(modules) == 1 and not hasattr(cubinet, "nothing")
    """)


def test_a_pickle_crosses_to_a_process_that_used_the_other_name():
    dump = "import pickle, {0}; print(pickle.dumps({0}.Tensor(16, 'f32', (1,))).hex())"
    load = "import pickle, {0}; assert {0}.Tensor is type(pickle.loads(bytes.fromhex(input())))"
    for writer, reader in itertools.permutations(["cubinet", "runtime"]):
        run_script(load.format(reader), input=run_script(dump.format(writer)).stdout)


@pytest.mark.parametrize(
    "imports",
    [
        "sys.path.insert(0, folder); import runtime, builder, cubinet",
        "sys.path.insert(0, folder); import cubinet; cubinet.load; import runtime, builder",
        "import cubinet; cubinet.load; sys.path.insert(0, folder); import runtime, builder",
    ],
)
def test_an_application_keeps_its_own_modules(application, probe_bundle, driver_env, imports):
    check = "import cubinet.tuning, cubinet.collectives; assert runtime.MINE + builder.MINE == 30"
    script = "\n".join(["import sys; folder = sys.argv[2]", imports, LAUNCH, check])
    run_script(script, probe_bundle, application, env=driver_env)


def test_the_torch_front_end_is_not_the_applications(tmp_path, probe_bundle):
    write_files(tmp_path, {"runtime/__init__.py": "", "runtime/torch.py": "MINE = True"})
    script = """
        import sys, runtime.torch, cubinet.torch
        assert runtime.torch.MINE and cubinet.torch.register(cubinet.load(sys.argv[1])["gather"])
    """
    run_script(script, probe_bundle, cwd=tmp_path)
