"""A batch for the indexer in which any stray read shows, and the indexer's trials."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch

import mla_core as mla
from mla_core.formats.index_keys import KEY_BYTES, WIDTH
from mla_core.reference import indexer as reference
from mla_core.runtime.checks import FP8
from mla_core.testing.cases import JUNK_PAGE
from mla_core.testing.measures import relative_error, same_bits
from mla_core.testing.pools import all_bytes
from mla_core.testing.trials import SLOTS, Draw

BOUND = 0.002  # Of a row of scores. Hopper's FP8 product keeps 14 bits of its largest term.


def blank_cache(pages: int, page_size: int, device: torch.device) -> torch.Tensor:
    """Every value and scale is NaN. Another layer's page lies before each page."""
    return torch.full((pages, 2, page_size, KEY_BYTES), 255, dtype=torch.uint8, device=device)[:, 1]


class IndexerCase:
    """Pages are in random order, unused slots and padding tokens are NaN, and unused table entries are far away.

    If it is `exact`, all numbers are small integers times powers of two. Any order of summing then gives the same
    scores, many of which are equal.
    """

    def __init__(
        self,
        heads: int,
        kv_lens: Sequence[int],
        query_lens: Sequence[int],
        device: torch.device,
        *,
        page_size: int = 64,
        exact: bool = True,
        padding_tokens: int = 0,
        seed: int = 0,
    ) -> None:
        self.exact, self.max_query_len = exact, max(query_lens, default=0)
        self._generator, self._device = torch.Generator(device).manual_seed(seed), device
        counts, tokens = [-(-length // page_size) for length in kv_lens], sum(query_lens)
        self.index_cache = blank_cache(sum(counts) + 1, page_size, device)
        self.page_table = self._integers([JUNK_PAGE]).repeat(len(counts), max(counts, default=0) + 1)
        self.kv_lens = self._integers(kv_lens)
        self.query_starts = self._integers(list(itertools.accumulate(query_lens, initial=0)))
        pages = torch.randperm(sum(counts), generator=self._generator, device=device) + 1
        for request, own in enumerate(pages.split(counts)):
            self.page_table[request, : len(own)] = own
            slots = self._slots(request, kv_lens[request])
            reference.write_index_keys(self.index_cache, slots, self._draw(len(slots), WIDTH))
        q, weights = self._draw(tokens + padding_tokens, heads, WIDTH), self._draw(tokens + padding_tokens, heads)
        q[tokens:] = weights[tokens:] = torch.nan
        self.q, self.weights = q.to(FP8), weights

    def plant(self, request: int, scores: torch.Tensor) -> None:
        """Gives a request's keys exactly these scores, for each of its tokens, by making them the keys' scales."""
        page_size, slots = self.index_cache.shape[1], self._slots(request, len(scores))
        values, scales = self.index_cache.flatten(1).split(page_size * WIDTH, 1)
        unit, where = torch.eye(1, WIDTH, device=self._device).to(FP8), (slots // page_size, slots % page_size)
        values.unflatten(1, (page_size, WIDTH))[where] = unit.view(torch.uint8)
        scales.view(torch.float32)[where] = scores.to(self._device)
        tokens = slice(*self.query_starts[request : request + 2].tolist())
        self.q.view(torch.uint8)[tokens], self.weights[tokens] = unit.view(torch.uint8), 0
        self.weights[tokens, -1] = 1

    @property
    def arguments(self) -> tuple[Any, ...]:
        batch = self.page_table, self.kv_lens, self.query_starts, self.max_query_len
        return self.q, self.weights, self.index_cache, *batch

    def expected_scores(self) -> torch.Tensor:
        shape = len(self.q), self.page_table.shape[1] * self.index_cache.shape[1]
        return reference.score_keys(*self.arguments, out=self.weights.new_full(shape, -torch.inf))

    def verify_scores(self, scores: torch.Tensor) -> None:
        want = self.expected_scores()
        finite = want.isfinite() & (not self.exact)
        torch.testing.assert_close(scores[~finite], want[~finite], rtol=0, atol=0, equal_nan=True)
        error = relative_error(scores[finite], want[finite])
        assert error <= BOUND, f"the scores' relative error is {error:.5f}"

    def verify(self, positions: torch.Tensor) -> None:
        """Unless the case is exact, keys may change places whose scores differ only by rounding."""
        want = reference.select_keys(*self.arguments, top_k=positions.shape[1])
        assert positions.dtype == torch.int32 and torch.equal(positions.clamp(max=0), want.clamp(max=0)), (
            "a row lists another number of keys than its reference's"
        )
        if self.exact:
            assert torch.equal(positions, want), f"row {int((positions != want).nonzero()[0, 0])} lists other keys"
            return
        assert ((positions.diff() > 0) | (positions[:, 1:] < 0)).all(), "a row does not ascend"
        scores = self.expected_scores()
        got, best = (scores.gather(1, x.long().clamp(min=0)).where(x >= 0, 0).sort().values for x in (positions, want))
        slack = 2 * BOUND * scores.nan_to_num(0, 0, 0).abs().amax(1, keepdim=True)
        assert (best - got <= slack).all(), "a row lacks one of its best keys"

    def _slots(self, request: int, length: int) -> torch.Tensor:
        page_size, position = self.index_cache.shape[1], torch.arange(length, device=self._device)
        return self.page_table[request, position // page_size].long() * page_size + position % page_size

    def _draw(self, *shape: int) -> torch.Tensor:
        normal = torch.randn(shape, generator=self._generator, device=self._device)
        return normal.round().clamp(-3, 3) if self.exact else normal

    def _integers(self, values: Sequence[int]) -> torch.Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


def quantise(draw: Draw, *, page_size: int, heads: int, dtype: torch.dtype) -> None:
    got, want = (blank_cache(-(-SLOTS // page_size), page_size, draw.device) for _ in range(2))
    tokens, skip_slot = 1 + draw.length(SLOTS - 1 if draw.device.type == "cuda" else 20), draw.choice((-1, 0))
    sizes = (4 * draw.normal(tokens, heads + 1, 1, dtype=torch.float32)).clamp(max=12).exp2()
    rows = (draw.normal(tokens, heads + 1, WIDTH, dtype=torch.float32) * sizes).to(dtype)
    slots, weights = draw.slots(draw.randint(0, tokens)), draw.normal(tokens, heads, dtype=dtype)
    mla.write_index_keys(got, slots, rows[:, 0], skip_slot=skip_slot)
    reference.write_index_keys(want, slots, rows[:, 0], skip_slot)
    assert torch.equal(all_bytes(got), all_bytes(want)), "write_index_keys stored other bytes than its reference"
    query = mla.quantise_index_query(rows[:, 1:], weights, scale=0.011)
    assert all(map(same_bits, query, reference.quantise_index_query(rows[:, 1:], weights, 0.011))), "the query differs"


def select(draw: Draw, *, heads: int, page_size: int, top_k: int) -> None:
    """Decodes, drafts and short prompts, and at times a request with a bad length or page."""
    query_lens = [draw.choice((1, 1, 2, 3, draw.length(40 if draw.device.type == "cuda" else 5))) for _ in range(3)]
    kv_lens = [draw.length(200_000, draw.choice((512, page_size))) for _ in query_lens]
    options = {"page_size": page_size, "padding_tokens": draw.choice((0, 3)), "seed": draw.number}
    case = IndexerCase(heads, kv_lens, query_lens, draw.device, exact=draw.number % 2 == 0, **options)
    if draw.random() < 0.15:
        case.kv_lens[1] = draw.choice((-1, 2**31 - 1))
    elif draw.random() < 0.15:
        case.page_table[1, 0] = draw.choice((-1, len(case.index_cache)))
    case.verify_scores(mla.score_keys(*case.arguments))
    case.verify(mla.select_keys(*case.arguments, top_k=top_k))


def prompt(draw: Draw, *, heads: int, top_k: int) -> None:
    """So many tokens that each has one list, which a long context must thin. Alone, the last one has many lists."""
    tokens, length = (1100, draw.randint(17_000, 50_000)) if draw.device.type == "cuda" else (3, 130)
    case = IndexerCase(heads, [length], [tokens], draw.device, exact=draw.number % 2 == 0, seed=draw.number)
    if draw.number % 4 == 2:
        case.plant(0, (draw.normal(length, dtype=torch.float32) / 2).round())  # Crowds of equal scores, 0 and -0.
    positions = mla.select_keys(*case.arguments, top_k=top_k)
    case.verify(positions)
    for back in range(2):
        token, kv_lens = slice(tokens - 1 - back, tokens - back), case.kv_lens - back
        q, weights, starts = case.q[token], case.weights[token], case.query_starts.clamp(max=1)
        again = mla.select_keys(q, weights, case.index_cache, case.page_table, kv_lens, starts, 1, top_k=top_k)
        assert torch.equal(again, positions[token]), "a token alone selects other keys"
