"""The conditions that proofs rest on say what the runtime does."""

import random

import pytest

from builder._pack.breaks import programs, terms
from builder._pack.breaks.any_call import AnyCall
from builder._pack.breaks.search import implies
from builder._pack.breaks.trial import Witness, variant_takes
from builder._pack.breaks.witnesses import described_call, described_device
from runtime._errors import Refusal
from runtime._formats.device import Device
from runtime._formats.family import Family
from runtime._formats.operations import OPERATIONS
from runtime._formats.store import open_store

NAMES = "add sub mul udiv urem sdiv srem and or xor shl lshr ashr eq ne ult ule slt sle sext"
NAMES += " select add_exact sub_exact mul_exact"


def value_at(term, point):
    done = {variable: terms.constant(value) for variable, value in point.items()}
    return terms.rewritten(term, lambda _: None, done).low


def some_value(pick, values):
    count = (values.high - values.low) // (values.step or 1)
    start = min(max(-values.low, 0) // (values.step or 1), count)
    step = pick.choice([0, 1, 2, 7, pick.randrange(600), pick.randrange(1 << pick.randrange(40))])
    return values.low + values.step * pick.choice([min(start + step, count)] * 30 + [0, count])


@pytest.mark.parametrize("seed", range(4))
def test_terms_of_random_arithmetic_hold_its_true_values(seed):
    pick = random.Random(seed)
    for _ in range(400):
        ranges = [(pick.choice([-90, 0, 1]), pick.choice([19, 300, 1 << 33])) for _ in "ab"]
        inputs = [
            terms.variable(n, *r, pick.choice([1, 2, 8])) for n, r in zip("ab", ranges, strict=True)
        ]
        point = {each: pick.choice(range(each.low, each.high + 1, each.step)) for each in inputs}
        registers = [(programs.unsigned(each, 64), point[each] % 2**64) for each in inputs] * 3
        registers += [(terms.constant(n), n) for n in (0, 1, 3, 7, 8, 248, 2**32 - 8, 2**64 - 1)]
        for _ in range(12):
            name = pick.choice(NAMES.split())
            bits = 64 if "exact" in name else pick.choice([8, 32, 64, 64])
            chosen = [pick.choice(registers) for _ in range(OPERATIONS[name].arity)]
            operands = [programs.unsigned(term, bits) for term, _ in chosen]
            faultless = value_at(programs._faultless(name, f"i{bits}", operands), point)
            try:
                value = OPERATIONS[name].apply(f"i{bits}", *(n % 2**bits for _, n in chosen))
            except Refusal:
                assert not faultless
                continue
            term = programs._operation(name, f"i{bits}")(*operands)
            assert (faultless, value_at(term, point)) == (1, value)
            assert value in range(term.low, term.high + 1, term.step or 1)
            registers += [(term, value)] * 3


def check_against_the_runtime(bundle, samples):
    """Returns how many of the calls were refused, and how many taken."""
    pick, store, device, counts = random.Random(0), open_store(bundle), Device("sm_90"), [0, 0]
    for family in (Family(store, name) for name in store.manifest.kernels):
        variants = [v for v in family.variants() if v.target.runs_on(device.capability)]
        for _ in range(samples * bool(variants)):
            form = pick.choice(variants)
            call = AnyCall(form.plan.signature, device)
            variant = pick.choice([v for v in variants if terms.FALSE not in call.conditions(v)])
            assert implies(call.conditions(form), call.conditions(form))  # as after a recompile
            holds = terms.every(call.conditions(variant))
            point = {part: some_value(pick, part) for part in call.parts.values()}
            if value_at(terms.every(call.givens()), point):
                named = {name: point[part] for name, part in call.parts.items()}
                witness = Witness(
                    described_call(family, {}, call.leaves_at(named)),
                    described_device(device, named, ("sm_count", "l2_bytes")),
                )
                assert variant_takes(variant, witness) == value_at(holds, point), witness
                counts[value_at(holds, point)] += 1
    return counts


def test_the_conditions_of_real_plans(probe_bundle, shipped_bundle):
    for bundle in (probe_bundle, shipped_bundle):
        assert min(check_against_the_runtime(bundle, 30)) > 5
