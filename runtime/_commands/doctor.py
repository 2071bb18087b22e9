"""The `doctor` command."""

import argparse
import contextlib
import importlib.metadata
import platform
import warnings
from collections.abc import Iterator
from typing import NamedTuple

from .. import __version__
from .._bundle import Bundle
from .._console import add_json, counted, print_json
from .._cuda.contexts import describe_ordinal
from .._cuda.driver import driver
from .._cuda.settings import Settings
from .._errors import DeviceError, Error, UsageError, listed
from .._formats.device import Device
from .._formats.schema import to_data
from .._kernel import dispatcher_of
from .._tuner.cases import has_rivals
from . import options
from .verify import Audit


class Finding(NamedTuple):
    check: str
    status: str  # "ok", "warning" or "failed"
    detail: str


class _Examination:
    def __init__(self) -> None:
        self.findings: list[Finding] = []

    def note(self, check: str, detail: str, status: str = "ok") -> None:
        self.findings.append(Finding(check, status, detail))

    @contextlib.contextmanager
    def checking(self, check: str) -> Iterator[None]:
        with warnings.catch_warnings(record=True) as heard:
            warnings.simplefilter("always", RuntimeWarning)
            try:
                yield
            except Error as error:
                self.note(check, str(error), "failed")
        for warning in heard:
            self.note(check, str(warning.message), "warning")

    def launcher(self) -> None:
        self.note("runtime", f"cubinet {__version__}, Python {platform.python_version()}")
        with self.checking("launcher"):
            if Settings(None, None).evaluator == "native":
                self.note("launcher", "native")
                return
            remedy = "Unset CUBINET_EVALUATOR."
            self.note("launcher", f"Python, which makes each call much slower. {remedy}", "warning")

    def devices(self) -> list[Device]:
        devices = []
        with self.checking("driver"):
            cuda, bindings = driver(), ""
            with contextlib.suppress(importlib.metadata.PackageNotFoundError):
                bindings = f", cuda-bindings {importlib.metadata.version('cuda-bindings')}"
            self.note("driver", f"CUDA {cuda.cuda}{bindings}")
            for ordinal in range(cuda.call("cuDeviceGetCount")):
                devices.append(device := describe_ordinal(cuda, ordinal))
                self.note(f"cuda:{ordinal}", f"{device}, {device.sm_count} SMs")
            if not devices:
                raise DeviceError("It sees no GPU. Check CUDA_VISIBLE_DEVICES.")
        return devices

    def bundle(self, name: str, tuning: str | None) -> Bundle | None:
        with self.checking("bundle"):
            store = options.find_store(name)
            audit = Audit(store)
            if problems := audit.problems:
                more = " `cubinet verify` lists the rest." if problems[1:] else ""
                raise Error(problems[0] + more)
            self.note("bundle", f"{counted(audit.variants, 'variant')}, {store.digest}")
            return Bundle(store, tuning=tuning, pdl=True, evaluator="python")
        return None

    def fit(self, bundle: Bundle, ordinal: int, device: Device) -> None:
        check = f"bundle on cuda:{ordinal}"
        runnable = [
            kernel
            for kernel in bundle.values()
            if any(
                target.runs_on(device.capability) for target in dispatcher_of(kernel).family.indexes
            )
        ]
        with self.checking(check):
            bundle.preload(ordinal)
            self.note(check, f"loaded {counted(len(runnable), 'kernel')}")
            if others := [name for name, kernel in bundle.items() if kernel not in runnable]:
                remedy = "Add this GPU to `targets` where a kernel is portable; WGMMA is not."
                self.note(check, f"not built for {device}: {listed(others)}. {remedy}", "warning")
            untuned = [
                kernel.family.name
                for kernel in map(dispatcher_of, runnable)
                if has_rivals(kernel) and not kernel.preferences(device)
            ]
            if untuned:
                remedy = "`cubinet tune` may make them faster."
                self.note(check, f"not tuned for it: {listed(untuned)}. {remedy}", "warning")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", nargs="?", help=options.BUNDLE_HELP)
    parser.add_argument("--table", help="a tuning table to check in place of the bundle's own")
    add_json(parser)


def run(args: argparse.Namespace) -> int:
    if args.table and args.bundle is None:
        raise UsageError("--table: name the bundle that it belongs to.")
    examination = _Examination()
    examination.launcher()
    devices = examination.devices()
    if args.bundle is not None and (bundle := examination.bundle(args.bundle, args.table)):
        # A context takes memory from a GPU that may be serving, so one of each kind is tried.
        kinds = [(str(device), device.sm_count) for device in devices]
        for ordinal in map(kinds.index, dict.fromkeys(kinds)):
            examination.fit(bundle, ordinal, devices[ordinal])
    healthy = all(finding.status != "failed" for finding in examination.findings)
    if args.json:
        print_json({"ok": healthy, "checks": to_data(examination.findings)})
    else:
        for check, status, detail in examination.findings:
            print(f"{status:8} {check}: {detail}")
    return 0 if healthy else 1
