"""Stands between the application and the DSL, and decides what becomes of each compile."""

import inspect
import threading
from collections.abc import Callable
from typing import Any

from .._errors import Error, ReplayError
from . import dsl
from .function import Replayed, launching_function
from .key import Compile, Key, is_torch_tensor
from .record import Recorder, call_site
from .replay import Answers, Hit, Miss
from .values import Undescribable

_REMEDY = "Capture the program again and rebuild the bundle, or run without --strict."


def _without_advice(need: Exception) -> str:
    """Editing a captured spec is no remedy."""
    return str(need).partition("\nTo cover it")[0].rstrip(".")


def _without_memory(value: Any) -> Any:
    """So that keeping a compile's arguments keeps no tensor alive."""
    if type(value) is dsl.Tensor or is_torch_tensor(value):
        return dsl.as_fake(value if type(value) is dsl.Tensor else dsl.from_torch(value))
    if not isinstance(value, tuple | list):
        return value
    items = list(map(_without_memory, value))
    if all(new is old for new, old in zip(items, value, strict=True)):
        return value
    return getattr(value, "_make", type(value))(items)


class _Skipped:
    """A compile that the bundle answered, which can still be made if the program needs it."""

    def __init__(self, hook: "Hook", request: Compile, hit: Hit, real: Callable[..., Any]) -> None:
        kwargs = {name: _without_memory(value) for name, value in request.kwargs.items()}
        self._request = request._replace(args=_without_memory(request.args), kwargs=kwargs)
        self._hook, self._hit, self._real = hook, hit, real
        self._function: Any = None
        self._lock = threading.Lock()

    def compile(self, need: Exception) -> Any:
        with self._lock:
            if self._function is None:
                self._function = self._compile(_without_advice(need))
        return self._function

    def _compile(self, need: str) -> Any:
        name, (function, args, kwargs, owner, options) = self._hit.kernel.name, self._request
        if self._hook.strict:
            raise ReplayError(f"{name} needs the DSL, which --strict forbids: {need}.")
        with dsl.trace_hashes(function) as hashes:
            compiled = self._real(owner, function, *args, **kwargs, options=options)
        if hashes[-1:] != [self._hit.guards.trace]:
            raise ReplayError(
                f"{name} needs the DSL ({need}), but what its trace reads has changed since "
                "`cute.compile` was called. Run without replay."
            )
        return compiled


class Hook:
    def __init__(self) -> None:
        self.recorder: Recorder | None = None
        self.answers: Answers | None = None
        self.strict = self.verify = False
        # Objects that a skipped trace would have changed. Holding one keeps its id its own.
        self._unchanged: dict[int, tuple[Any, _Skipped]] = {}
        dsl.intercept(self._on_compile, self._on_call)

    def _on_compile(self, real: Any, owner: Any, entry: Any, /, *args: Any, **kwargs: Any) -> Any:
        function, given = entry, args
        if not inspect.isfunction(entry):
            method = entry if inspect.ismethod(entry) else getattr(entry, "__call__", None)  # noqa: B004
            if not inspect.ismethod(method):
                return real(owner, entry, *args, **kwargs)  # The DSL says what is wrong.
            function, given = method.__func__, (method.__self__, *args)
        named = {
            k: v for k, v in kwargs.items() if k not in ("options", "no_cache", "no_jit_engine")
        }
        request = Compile(inspect.unwrap(function), given, named, owner, kwargs.get("options"))
        result, found = self._decide(request, lambda: real(owner, entry, *args, **kwargs))
        if found is None:
            return result
        key, hit = found
        skipped = _Skipped(self, request, hit, real)
        for position in hit.guards.changed:
            value = key.values.mutable[position]
            self._unchanged[id(value)] = value, skipped
        return Replayed.of(key, hit, skipped.compile)

    def _on_call(self, real: Any, owner: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        def run() -> Any:
            return real(owner, function, *args, **kwargs)

        def refused(need: Exception) -> Any:
            if self.strict:
                raise ReplayError(
                    f"The call needs the DSL, which --strict forbids: {_without_advice(need)}."
                )
            return lambda *_, **__: run()

        request = Compile(function, args, kwargs, None, None)
        result, found = self._decide(request, run)
        if found is None:
            return result
        key, hit = found
        bound = inspect.signature(function).bind(*args, **kwargs)
        bound.apply_defaults()
        passed = inspect.BoundArguments(inspect.Signature(key.parameters), bound.arguments)
        return launching_function(key, hit, refused)(*passed.args, **passed.kwargs)

    def _key(self, request: Compile) -> Key:
        """After any skipped trace whose changes to these objects this one would have seen."""
        while True:
            try:
                key = Key(request)
            except (Undescribable, Error):
                raise
            except Exception as error:  # The program's own objects may raise anything.
                raise Undescribable(f"describing it raised {error!r}") from error
            stale = [id(value) for value in key.values.mutable if id(value) in self._unchanged]
            if not stale:
                return key
            need = Error("the program compiles an object again that its first trace changes")
            self._unchanged[stale[0]][1].compile(need)
            self._unchanged.pop(stale[0], None)

    def _decide(
        self, request: Compile, run: Callable[[], Any]
    ) -> tuple[Any, tuple[Key, Hit] | None]:
        """Either the DSL's own result, or a hit."""
        label = getattr(request.function, "__qualname__", "a compile")
        try:
            key = self._key(request)
        except Undescribable as reason:
            if self.recorder:
                self.recorder.refuse(label, reason)
            if self.strict:
                raise ReplayError(
                    f"{call_site()}: {label} cannot be replayed: {reason}. Change that, or "
                    "run without --strict."
                ) from None
            # Any skipped trace may have changed a part that could not be described.
            for _, skipped in self._reachable(request):
                skipped.compile(reason)
            return run(), None
        if self.answers:
            try:
                hit = self.answers.find(key)
            except Miss as miss:
                if self.strict:
                    nearest = self.answers.nearest(key)
                    remedy = "Change that, or run without --strict." if miss.is_final else _REMEDY
                    message = f"{call_site()}: {label} is a miss: {miss}.{nearest}\n{remedy}"
                    raise ReplayError(message) from None
            else:
                return self._accept(request, key, hit, run)
        return self._run(request, key, run), None

    def _reachable(self, request: Compile) -> list[tuple[Any, _Skipped]]:
        given = (*request.args, *request.kwargs.values())
        return [self._unchanged.pop(id(x)) for x in given if id(x) in self._unchanged]

    def _accept(
        self, request: Compile, key: Key, hit: Hit, run: Callable[[], Any]
    ) -> tuple[Any, tuple[Key, Hit] | None]:
        if not self.verify:
            return None, (key, hit)
        with dsl.trace_hashes(request.function) as hashes:
            result = run()
        if hashes[-1:] != [hit.guards.trace]:
            raise ReplayError(
                f"{call_site()}: {hit.kernel.name} passed its guards, but expected the trace "
                f"{hit.guards.trace[:12]} and found {' '.join(h[:12] for h in hashes)}. The kernel "
                "depends on something that replay cannot see. Pass that to it as an argument."
            )
        if request.compile_callable is None:  # A direct call has now launched.
            return result, None
        return None, (key, hit._replace(guards=hit.guards._replace(changed=())))

    def _run(self, request: Compile, key: Key, run: Callable[[], Any]) -> Any:
        if self.recorder is None:
            return run()
        return self.recorder.record(key, request.function, run)
