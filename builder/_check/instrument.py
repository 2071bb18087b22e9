"""Rewrites a host function's IR so that it can run here, on any input, without crashing.

What LLVM leaves undefined gets the meaning that plans give it: fresh memory and poison are zero,
shift counts wrap, float-to-integer casts saturate, and every NaN is the same NaN.
"""

import re

from runtime._formats.operations import C_LIBRARY

from .._lift.host import HostFunction
from .._lift.llvm_text import NAME
from .._lift.llvm_types import FLOAT_KINDS

ENTRY, FAULT = "check_entry", "check_division_fault"
ABORTED = -1

_FLOAT = "|".join(FLOAT_KINDS)
_FLAGS = re.compile(
    r" (?:nsw|nuw|nusw|exact|disjoint|nneg|inbounds|fast|nnan|ninf|nsz|arcp|contract|afn|reassoc)\b"
)
_RESULT = rf"\s*(%{NAME}) = "
_ALLOCA = re.compile(rf"{_RESULT}alloca (.+?)(?:, (i\d+) (\d+))?(?:, align \d+)?(, addrspace.*)?$")
_DIVISION = re.compile(rf"{_RESULT}([su](?:div|rem)) i(\d+) (\S+), (\S+)$")
_SHIFT = re.compile(rf"{_RESULT}(shl|lshr|ashr) i(\d+) (\S+), (%\S+)$")
_TO_INTEGER = re.compile(rf"{_RESULT}(fpto[su]i) ({_FLOAT}) (\S+) to (i\d+)$")
_ROUNDING = "|".join(
    (*C_LIBRARY, "minnum", "maxnum", "minimum", "maximum", "roundeven", "nearbyint")
)
_FLOAT_RESULT = re.compile(
    rf"{_RESULT}(?:f(?:add|sub|mul|div|rem) ({_FLOAT}) |fp(?:ext|trunc) .* to ({_FLOAT})$"
    rf"|(?:tail )?call ({_FLOAT}) @(?:llvm\.)?(?:{_ROUNDING})f?[.(])"
)
_NAN = {"half": "0xH7E00", "bfloat": "0xR7FC0"}
# Older C run-time libraries lack these conversions, which LLVM's bfloat code calls.
_TO_BFLOAT = """
define bfloat @__truncsfbf2(float %value) {
  %bits = bitcast float %value to i32
  %high = lshr i32 %bits, 16
  %odd = and i32 %high, 1
  %bias = add i32 %odd, 32767
  %sum = add i32 %bits, %bias
  %rounded = lshr i32 %sum, 16
  %nan = fcmp uno float %value, %value
  %chosen = select i1 %nan, i32 %high, i32 %rounded
  %narrow = trunc i32 %chosen to i16
  %result = bitcast i16 %narrow to bfloat
  ret bfloat %result
}
define bfloat @__truncdfbf2(double %value) {
  ; Rounds to odd on the way, so that rounding twice does no harm.
  %near = fptrunc double %value to float
  %back = fpext float %near to double
  %wanted = bitcast double %value to i64
  %got = bitcast double %back to i64
  %inexact = fcmp one double %back, %value
  %larger = icmp ugt i64 %got, %wanted
  %away = and i1 %inexact, %larger
  %step = zext i1 %away to i32
  %sticky = zext i1 %inexact to i32
  %bits = bitcast float %near to i32
  %chopped = sub i32 %bits, %step
  %odd = or i32 %chopped, %sticky
  %single = bitcast i32 %odd to float
  %result = call bfloat @__truncsfbf2(float %single)
  ret bfloat %result
}
"""


def _rewrite(line: str, t: str, declarations: set[str]) -> list[str]:
    """`t` is a prefix for new names that no other line has."""
    if match := _ALLOCA.match(line):
        name, kind, _, count, _ = match.groups()
        return [
            line,
            f"{t}end = getelementptr {kind}, ptr null, i64 {count or 1}",
            f"{t}size = ptrtoint ptr {t}end to i64",
            f"call void @llvm.memset.p0.i64(ptr {name}, i8 0, i64 {t}size, i1 false)",
        ]
    if match := _DIVISION.match(line):
        name, operation, bits, a, b = match.groups()
        kind, is_signed = f"i{bits}", str(operation[0] == "s").lower()
        return [
            f"{t}zero = icmp eq {kind} {b}, 0",
            f"{t}lowest = icmp eq {kind} {a}, {-(1 << int(bits) - 1)}",
            f"{t}minus = icmp eq {kind} {b}, -1",
            f"{t}both = and i1 {t}lowest, {t}minus",
            f"{t}overflow = and i1 {t}both, {is_signed}",
            f"{t}fault = or i1 {t}zero, {t}overflow",
            f"{t}before = load i1, ptr @{FAULT}",
            f"{t}after = or i1 {t}before, {t}fault",
            f"store i1 {t}after, ptr @{FAULT}",
            f"{t}safe = select i1 {t}fault, {kind} 1, {kind} {b}",
            f"{name} = {operation} {kind} {a}, {t}safe",
        ]
    if match := _SHIFT.match(line):
        name, operation, bits, a, b = match.groups()
        return [
            f"{t}count = urem i{bits} {b}, {bits}",
            f"{name} = {operation} i{bits} {a}, {t}count",
        ]
    if match := _TO_INTEGER.match(line):
        name, operation, source, value, result = match.groups()
        intrinsic = f"{result} @llvm.{operation}.sat.{result}.{FLOAT_KINDS[source]}"
        declarations.add(f"declare {intrinsic}({source})")
        return [f"{name} = call {intrinsic}({source} {value})"]
    if match := _FLOAT_RESULT.match(line):
        name, kind = match[1], match[2] or match[3] or match[4]
        nan = _NAN.get(kind, "0x7FF8000000000000")
        return [
            f"{t}raw = {line.partition(' = ')[2]}",
            f"{t}nan = fcmp uno {kind} {t}raw, {t}raw",
            f"{name} = select i1 {t}nan, {kind} {nan}, {kind} {t}raw",
        ]
    if re.search(r"@(abort|llvm\.trap)\(", line):
        return []
    return [f"ret i32 {ABORTED}"] if line.strip() == "unreachable" else [line]


def _entry(host: HostFunction) -> list[str]:
    """A function that takes the inputs as an array of 64-bit words."""
    lines, arguments, count = [f"define i32 @{ENTRY}(ptr %words) {{"], [], 0
    for parameter in host.module.function(host.name).parameters:
        kind, value = parameter.type.text, "zeroinitializer"
        for path, leaf in parameter.type.leaves():
            lines.append(f"%at{count} = getelementptr i64, ptr %words, i64 {count}")
            lines.append(f"%leaf{count} = load {leaf.text}, ptr %at{count}")
            if path:
                where = ", ".join(map(str, path))
                inserted = f"insertvalue {kind} {value}, {leaf.text} %leaf{count}, {where}"
                lines.append(f"%whole{count} = {inserted}")
            value = f"%whole{count}" if path else f"%leaf{count}"
            count += 1
        arguments.append(f"{kind} {value}")
    return [*lines, f"%status = call i32 @host({', '.join(arguments)})", "ret i32 %status", "}"]


def runnable_module(host: HostFunction, handles: dict[str, int]) -> str:
    """The host function alone. `handles` gives the globals that hold kernels their values."""
    header, *body = host.module.body(host.name)
    declarations = {"declare void @llvm.memset.p0.i64(ptr, i8, i64, i1)"}
    lines = [re.sub(rf"@{NAME}", "@host", header, count=1)]
    for number, line in enumerate(body):
        line = re.sub(r"(?<![%@\w.])(poison|undef)\b", "zeroinitializer", _FLAGS.sub("", line))
        lines += _rewrite(line.partition(", !")[0], f"%check.{number}.", declarations)
    used = set(re.findall(rf"@({NAME})", "\n".join(body)))
    others = [f"@{FAULT} = global i1 false", *_entry(host)]
    for line in host.module.text.split("\n"):
        name = re.match(rf"(?:declare [^@]*)?@({NAME})", line)
        if name and name[1].strip('"') in handles:
            handle = handles[name[1].strip('"')]
            others.append(f"@{name[1]} = internal global ptr inttoptr (i64 {handle} to ptr)")
        elif line.startswith("%") or (name and name[1] in used and name[1] != "llvm.memset.p0.i64"):
            others.append(re.sub(r" #\d+$", "", line))
    return "\n".join([*others, *sorted(declarations), *lines, "}", _TO_BFLOAT])
