"""Assumed clusters, workspaces, im2col descriptors and packed dtypes compute the right numbers."""

import pytest

import runtime

torch = pytest.importorskip("torch")

from tests.gpu.support import captured, integers, poisoned, random  # noqa: E402


def test_an_assumed_count_of_clusters_runs_only_where_it_holds(probes):
    out = integers(0, 0)
    probes["served_clusters"](out)
    served = out[1].item()
    assert 0 < 2 * served <= torch.cuda.get_device_properties(0).multi_processor_count
    for pairs in (65, 66) * 2:
        kernel = probes["assumed_clusters"].select(pairs=pairs)
        out.zero_()
        if pairs == served:
            kernel(out)
        else:
            with pytest.raises(runtime.CallError, match=f"this one has {served}"):
                kernel(out)
        assert out.tolist() == [served if pairs == served else 0] * 2


def tiles_and_table():
    tiles = poisoned(2, 32, 32, dtype=torch.float32)
    return tiles, integers(*(tile.data_ptr() for tile in tiles), dtype=torch.int64)


def assert_counts_from(tiles, first):
    assert tiles.flatten().tolist() == list(range(first, first + 2048))


def test_workspaces_serve_calls_on_many_streams(probes):
    streams = [torch.cuda.current_stream(), *(torch.cuda.Stream() for _ in range(3))]
    calls = [tiles_and_table() for _ in range(64)]
    torch.cuda.synchronize()
    for number, (_, table) in enumerate(calls):
        with torch.cuda.stream(streams[number % 4]):
            probes["two_workspaces"](table, float(number))
    torch.cuda.synchronize()
    for number, (tiles, _) in enumerate(calls):
        assert_counts_from(tiles, number)


def test_a_graph_has_its_own_workspaces(probes):
    kernel, (tiles, table) = probes["two_workspaces"], tiles_and_table()
    kernel(table, 0.0)
    graph = captured(lambda: kernel(table, 7.0))
    for _ in range(3):
        tiles.zero_()
        graph.replay()
        assert_counts_from(tiles, 7)


@pytest.mark.parametrize("padding", [0, 1, 2])
def test_an_im2col_load_gives_what_a_filters_tap_sees(probes, padding):
    """Its 64 pixels run on from one image into the next."""
    image = random(4, 5, 6, 4, dtype=torch.float32)
    padded = torch.nn.functional.pad(image, (0, 0, padding, 0, padding, 0))
    wanted = padded[:, 1:, 1:].reshape(-1, 4)[:64]
    for _ in range(2):
        out = poisoned(64, 4, dtype=torch.float32)
        probes["encoded_im2col"](image, out, padding)
        assert torch.equal(out, wanted)


@pytest.mark.parametrize(("dtype", "row"), [("i4", 32), ("f6e2m3", 48), ("f6e3m2", 48)])
def test_a_packed_tensors_rows_are_where_its_strides_say(probes, dtype, row):
    data = torch.randint(256, (5, 3 * row), device="cuda", dtype=torch.uint8)
    packed = runtime.Tensor(data.data_ptr(), dtype, (5, 64), (3 * 64, 1))
    for _ in range(2):
        out = data.new_zeros(5, row)
        probes["packed_rows"](packed, out)
        assert torch.equal(out, data[:, :row])
