"""Finds numbers that are typed as in prose, which YAML and Python would read as something else."""

import math
import re

_QUOTED = re.compile("'[^']*'|\"[^\"]*\"")
_GROUPED = re.compile(r"(?<![\w.])[1-9][0-9]{0,2}(?:,[0-9]{3})+(?![\w.])")
_AFTER_LARGE = re.compile(r"[0-9]{4}, *\Z")
_SPACED_BEFORE, _SPACED_AFTER = re.compile(r"\S, +\Z"), re.compile(r", +[^\s\])]")
_TIGHT_COMMA = re.compile(r"[^#\s],[^\s\])]|\S,[^#\s\])]")  # `#` stands for a grouped number
_CARET = re.compile(r"(?P<base>[\w.]+|[)\]])(?P<sign> *\^ *)(?=(?P<power>-?[\w.]+|\())")
_BIT_OPERATORS = ("%", "//", "<<", ">>", "&", "^")
_USUAL_BASES = (10, 100, 1000)  # besides the powers of two


def _odd_part(number: int) -> int:
    return number // (number & -number)


def _is_one_number(groups: list[str], before: str, after: str, amid_tight_commas: bool) -> bool:
    """`16,384` is rounder, in binary, as one number, and `64,128` and `96,256` are as two."""
    if any(group.startswith("0") for group in groups) or not (before + after).strip():
        return True
    apart = math.prod(_odd_part(int(group)) for group in groups)
    beside_spaced_comma = _SPACED_BEFORE.search(before) or _SPACED_AFTER.match(after)
    if beside_spaced_comma and not amid_tight_commas and (apart > 1 or len(groups) == 2):
        return True
    if apart == 1:
        return False
    if _AFTER_LARGE.search(before):
        return True
    return not amid_tight_commas and _odd_part(int("".join(groups))) <= apart


def grouped_number(text: str) -> str | None:
    """The problem, if a comma in these items or this expression may mark thousands."""
    text = _QUOTED.sub("x", text)
    amid_tight_commas = bool(_TIGHT_COMMA.search(_GROUPED.sub("#", text)))
    for match in _GROUPED.finditer(text):
        groups = match[0].split(",")
        before, after = text[: match.start()], text[match.end() :]
        if len(groups) < 8 and _is_one_number(groups, before, after, amid_tight_commas):
            problem = f"a comma starts the next item, so write {''.join(groups)} and not {match[0]}"
            if any(group.startswith("0") for group in groups):
                return f"expected a number with no leading zero: {problem}."
            return f"{problem}. If {len(groups)} values are meant, write {', '.join(groups)}."
    return None


def _is_power(base: str, power: str, is_tight: bool, before: str) -> bool:
    """Bit patterns are names or hexadecimal. Powers have round bases, or no spaces."""
    if not base.isdecimal():
        return is_tight and power in ("2", "3") and base[:2].lower() not in ("0x", "0b", "0o")
    if power[:2].lower() in ("0x", "0b", "0o") or len(base) > 20 or int(base) < 2:
        return False
    is_round = int(base) in _USUAL_BASES or _odd_part(int(base)) == 1
    return is_tight or (is_round and not before.rstrip().endswith(_BIT_OPERATORS))


def caret_power(text: str) -> str | None:
    """The problem, if a `^` in this expression may stand for a power."""
    text = _QUOTED.sub("''", text)
    for match in _CARET.finditer(text):
        base, power = match["base"], match["power"]
        if _is_power(base, power, match["sign"] == "^", text[: match.start()]):
            plain = f"{int(base):#x} ^ {power}" if base.isdecimal() else f"{base} ^ {power}"
            return (
                f"`^` is exclusive or, and not a power. Write `{base} ** {power}` for the power, "
                f"or `{plain}` for the bits."
            )
    return None
