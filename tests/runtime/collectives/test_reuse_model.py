"""Every interleaving of a few ranks, to show that each way of reusing a buffer is safe.

A rank is a list of atomic steps on slots, and its kernels do not overlap, as the PDL wait ensures.
Memory is sequentially consistent here, so this says nothing of fences.
"""

import itertools

import pytest

from runtime.collectives._exchange import _SLOTS
from runtime.collectives._lamport import GENERATIONS

EMPTY = None


def lamport(world, calls, generations=GENERATIONS, cleans=0):
    """Each call is its mailboxes in order, and its tokens. It cleans the generation `cleans` on."""

    def program(rank):
        for call, (boxes, tokens) in enumerate(calls):
            for box in boxes:
                places = list(itertools.product(range(world), range(tokens)))
                now = call % generations
                yield from (("put", (peer, box, now, rank, t), call) for peer, t in places)
                yield from (("poll", (rank, box, now, peer, t), call) for peer, t in places)
                if cleans is not None:
                    dirty = (call + cleans) % generations
                    yield from (("put", (rank, box, dirty, peer, t), EMPTY) for peer, t in places)

    return [list(program(rank)) for rank in range(world)]


def epochs(world, calls, slots=_SLOTS, signal_first=False, period=4):
    """The exchanges of protocol 1. Epochs wrap at `period`, which stands for 2**32."""

    def program(rank):
        for call in range(1, calls + 1):
            slot, peers = call % period % slots, range(world)
            data = [("put", (peer, "data", slot, rank), call) for peer in peers]
            signals = [("put", (peer, "signal", slot, rank), call % period) for peer in peers]
            yield from (signals + data if signal_first else data + signals)
            yield from (("await", (rank, "signal", slot, peer), call % period) for peer in peers)
            yield from (("read", (rank, "data", slot, peer), call) for peer in peers)

    return [list(program(rank)) for rank in range(world)]


def explore(programs, on_deadline=None):
    """The first fault found, or None. A rank that gives up "stops", or else "goes on" sending."""
    start = ((0,) * len(programs), frozenset(), frozenset())
    seen, waiting = {start}, [start]
    while waiting:
        places, stored, failed = waiting.pop()
        memory, following = dict(stored), []
        for rank, program in enumerate(programs):
            if places[rank] == len(program):
                continue
            kind, slot, value = program[places[rank]]
            moved = (*places[:rank], places[rank] + 1, *places[rank + 1 :])
            held = memory.get(slot)
            if kind == "put":
                after = {k: v for k, v in (memory | {slot: value}).items() if v is not EMPTY}
                silent = rank in failed and on_deadline == "stops" and value is not EMPTY
                following.append((moved, stored if silent else frozenset(after.items()), failed))
            elif rank in failed or held == value:
                following.append((moved, stored, failed))
            elif kind == "read" or (kind == "poll" and held is not EMPTY):
                return "wrong data"
            elif on_deadline:
                following.append((moved, stored, failed | {rank}))
        if not following and places != tuple(map(len, programs)):
            return "hang"
        waiting += [state for state in following if state not in seen]
        seen.update(following)
    return None


ONE_SHOT, TWO_SHOTS, TAIL = ["wholes"], ["shares", "sums"], ["routed and shared", "columns"]
ALONE = [(["columns"], 1)] * 5


def parcels(world, sizes):
    """A note and its payload are each awaited and emptied as a mailbox is, but sent together."""
    return lamport(world, [(["parcels"], 2 * size) for size in sizes], _SLOTS)


@pytest.mark.parametrize("world", [2, 3])
@pytest.mark.parametrize("boxes", [ONE_SHOT, TWO_SHOTS, TAIL])
def test_three_generations_are_safe(world, boxes):
    assert explore(lamport(world, [(boxes, 1)] * 5)) is None


def test_any_mix_of_one_and_two_shots_and_of_sizes_is_safe():
    for calls in itertools.product([(ONE_SHOT, 1), (ONE_SHOT, 2), (TWO_SHOTS, 2)], repeat=5):
        assert explore(lamport(2, calls)) is None


def test_two_slots_are_safe_for_parcels_of_any_sizes():
    assert explore(parcels(3, [1] * 4)) is None
    for sizes in itertools.product([1, 2], repeat=4):
        assert explore(parcels(2, sizes)) is None


@pytest.mark.parametrize("world", [2, 3])
def test_two_slots_are_safe_across_the_epochs_wrap(world):
    assert explore(epochs(world, 7)) is None


@pytest.mark.parametrize(
    "programs", [lamport(2, ALONE), lamport(2, [(TAIL, 1)] * 5), parcels(2, [1] * 5), epochs(2, 7)]
)
def test_a_rank_that_gives_up_must_send_no_more(programs):
    assert explore(programs, on_deadline="stops") is None
    assert explore(programs, on_deadline="goes on") == "wrong data"


@pytest.mark.parametrize(
    "programs",
    [
        pytest.param(lamport(2, ALONE, generations=1), id="a mailbox alone, of one generation"),
        pytest.param(lamport(2, ALONE, cleans=None), id="no cleaning"),
        pytest.param(lamport(2, ALONE, cleans=1), id="cleaning the next generation"),
        pytest.param(epochs(2, 3, slots=1), id="one slot"),
        pytest.param(epochs(2, 3, signal_first=True), id="the signal before the data"),
    ],
)
def test_the_model_finds_known_faults(programs):
    assert explore(programs) in ("wrong data", "hang")
