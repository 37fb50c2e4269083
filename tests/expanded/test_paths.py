"""Which requests are expanded, and which of their prefixes only once."""

import itertools
import random

import pytest
import torch

import mla_core as mla
from mla_core.runtime import devices
from mla_core.testing.offline import GPUS
from mla_core.tuning import prefill as tuning

SPEC = mla.CacheSpec()
LONG = 32768


@pytest.mark.parametrize("heads", [6, 16, 128])
def test_one_request_is_counted_as_decode_is_cheaper_has_it(heads):
    for new, prefix in itertools.product((1, 20, 128, 250, 900, 8192), (0, 256, LONG)):
        assert mla.count_absorbed(SPEC, [new], [prefix], heads=heads) == mla.decode_is_cheaper(
            SPEC, new, prefix, heads=heads
        )


@pytest.mark.parametrize(
    ("news", "prefixes", "options", "count"),
    [
        ([], [], {}, 0),
        ([1, 1, 100, 512, 4096], [LONG] * 4 + [0], {}, 3),
        ([1, 1, 100], [LONG, LONG, 0], {}, 3),  # A short prompt is not worth a second path.
        ([20, 30, 4096], [0, LONG, 0], {}, 2),  # Nor does it take a long prefix along.
        ([1, 100, 100, 100, 100], [LONG] * 5, {}, 5),
        ([1, 100, 100, 100, 100], [LONG] * 5, {"shared_prefixes": [([1, 2, 3, 4], LONG)]}, 1),
        ([32] * 64, [LONG] * 64, {"shared_prefixes": [(list(range(64)), LONG)]}, 0),  # They fill one another's tiles.
        ([1, 512, 4096], [LONG, LONG, 0], {"among": [0, 3]}, 0),
    ],
)
def test_a_batch_divides_where_it_costs_least(news, prefixes, options, count):
    assert mla.count_absorbed(SPEC, news, prefixes, heads=16, **options) == count


@pytest.mark.parametrize(("among", "message"), [([], "the length of among is 0"), ([2], "the largest of among is 2")])
def test_a_count_that_the_batch_lacks_is_refused(among, message):
    with pytest.raises(ValueError, match=message):
        mla.count_absorbed(SPEC, [1], [0], heads=16, among=among)


def find(rows, lengths, device):
    table = torch.tensor([row + [-1] * (12 - len(row)) for row in rows], device=device)
    return sorted(mla.find_shared_prefixes(mla.CacheSpec(4), table, lengths, heads=tuning.WORTH_A_SYNC))


def test_a_short_common_start_does_not_hide_long_ones(device):
    rows = [[0, 1, 2, 3, 4], [0, 5, 6, 7, 8], [9], [0, 1, 2, 3, 10], [0, 5, 6, 7, 8], [0, 11, 2, 3, 4]]
    assert find(rows, [20, 20, 4, 20, 19, 20], device) == [([0, 3], 16), ([1, 4], 16)]
    assert find(rows, [20, 0, 4, 0, 0, 20], device) == [([0, 5], 4)]


@pytest.mark.parametrize("seed", range(20))
def test_no_other_grouping_saves_much_more(seed, device):
    rng = random.Random(seed)
    rows = [rng.choices((0, 256), (4, 1), k=rng.randint(0, 6)) for _ in range(5)]

    def saving(group):
        common = itertools.takewhile(lambda pages: len(set(pages)) == 1, zip(*(rows[n] for n in group), strict=False))
        return 4 * len(list(common)) * (len(group) - 1)

    found = find(rows, [4 * len(row) for row in rows], device)
    groupings = (
        [[n for n in range(5) if to[n] == group] for group in range(3)] for to in itertools.product(range(4), repeat=5)
    )
    assert all(saving(requests) == length * (len(requests) - 1) > 0 for requests, length in found)
    assert len({n for requests, _ in found for n in requests}) == sum(len(requests) for requests, _ in found)
    best = max(sum(map(saving, groups)) for groups in groupings)
    assert sum(saving(requests) for requests, _ in found) >= 0.75 * best


def test_short_prefixes_are_not_worth_reading_the_table():
    table = torch.arange(512).expand(2, -1)
    assert mla.find_shared_prefixes(SPEC, table, [LONG, 1024], heads=16) == []
    assert mla.find_shared_prefixes(SPEC, table, [LONG, LONG], heads=16) == [([0, 1], LONG)]


@pytest.mark.parametrize(
    ("arch", "head_dims", "family"),
    [("sm90", (128, 128), "hopper"), ("sm90", (48, 80), "portable"), ("sm80", (128, 128), "portable")],
)
def test_only_the_hopper_prefill_is_advised_over_an_engines_own(arch, head_dims, family, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", "auto")
    monkeypatch.setattr(devices, "INTERPRETED", False)
    monkeypatch.setattr(devices, "describe", lambda _: GPUS[arch])
    choice = mla.choose_prefill(SPEC, head_dims, "cpu")
    assert (choice.family, choice.warning is None) == (family, family == "hopper")
