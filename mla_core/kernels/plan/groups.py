"""Finds the requests whose page tables begin alike, and puts each into the one group that saves it most.

Prefixes nest, so they are compared at a ladder of depths, the *levels*, by a hash of each table up to each. A hash only
proposes: how many tiles a group shares is found by comparing the tables themselves. The kernels run in this order.
"""

from __future__ import annotations

from typing import NamedTuple

import triton
import triton.language as tl

from mla_core.kernels.common.pieces import TILE, Mode
from mla_core.kernels.plan.balanced import PlanConfig
from mla_core.kernels.plan.requests import CHUNK, Requests, count_ordered, read

LEVELS = tl.constexpr(64)  # Four to an octave, from 256 keys to 14M.
MOST_TILES = tl.constexpr(1 << 22)  # Of a shared prefix. With a group's row numbers, its length still fits 32 bits.
ENTRIES = tl.constexpr(1024)  # Of a page table, read at a time.


class Groups(NamedTuple):
    """What the kernels leave for one another. Each array has an entry for each request, except where it says."""

    hashes: tl.tensor  # `LEVELS` for each request.
    reach: tl.tensor  # How many tiles it could share.
    rows: tl.tensor
    choice: tl.tensor  # Equal for the members of a group.
    common: tl.tensor  # The tiles that it has in common with the leader of its choice.
    first: tl.tensor  # Its group's first member.
    offset: tl.tensor  # Where its rows begin among its group's.
    members: tl.tensor  # These three are its group's.
    group_rows: tl.tensor
    tiles: tl.tensor
    place: tl.tensor  # Of a first member: where its group begins among all shared rows; -1 if it is not worth sharing.
    listed: tl.tensor  # For each group that is, its first member.
    totals: tl.tensor  # How many such groups there are, and how many rows they have.


@triton.jit(do_not_specialize=(*Requests._fields, "page_table", "table_stride"))
def hash_prefixes(
    kv_lens: tl.tensor,
    query_starts: tl.tensor,
    size: tl.tensor,
    heads: tl.tensor,
    max_tokens: tl.tensor,
    max_query_len: tl.tensor,
    max_length: tl.tensor,
    rule: tl.tensor,
    origin: tl.tensor,
    max_offset: tl.tensor,
    mode: Mode,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    groups: Groups,
    config: PlanConfig,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """A request can share the whole tiles before its new tokens, if its rows leave room in a block for another's."""
    bounds, ordered = (max_tokens, max_query_len, max_length), count_ordered(query_starts, size, max_offset)
    requests = Requests(kv_lens, query_starts, size, heads, *bounds, rule, origin, max_offset, ordered)
    index, level = tl.program_id(0), tl.arange(0, LEVELS)
    request = read(requests, mode, index)
    older = tl.maximum(request.length - request.rows // heads, 0)
    fits = (request.rows > 0) & (request.rows <= config.block_rows // 2)
    reach = tl.where(fits, tl.minimum(older // TILE, MOST_TILES), 0)

    pages, end = page_table + index.to(tl.int64) * table_stride, tl.cdiv(reach * TILE, PAGE_SIZE)
    last = tl.cdiv(_tiles_at(level) * TILE, PAGE_SIZE) - 1
    hashes, total = tl.zeros([LEVELS], tl.int64), tl.zeros([], tl.int64)
    for start in range(0, end, ENTRIES):
        entry = start + tl.arange(0, ENTRIES)
        mixed = _mix(tl.load(pages + entry, entry < end, 0), entry)
        found = tl.gather(total + tl.cumsum(mixed), tl.minimum(tl.maximum(last - start, 0), ENTRIES - 1), 0)
        hashes, total = tl.where(last >= start, found, hashes), total + tl.sum(mixed)
    # A level that it does not reach matches no other request's.
    own = tl.where(_tiles_at(level) <= reach, (hashes & 0x7FFFFFFF).to(tl.int32), -1 - index)
    tl.store(groups.hashes + index * LEVELS + level, own)
    tl.store(groups.reach + index, reach)
    tl.store(groups.rows + index, request.rows)


@triton.jit(do_not_specialize=["size", "page_table", "table_stride"])
def choose_levels(
    size: tl.tensor,
    page_table: tl.tensor,
    table_stride: tl.tensor,
    groups: Groups,
    config: PlanConfig,
    PAGE_SIZE: tl.constexpr,
) -> None:
    """A deeper level shares more keys among fewer requests. The first request that matches at a level leads it."""
    index, level = tl.program_id(0), tl.arange(0, LEVELS)
    own, reach = tl.load(groups.hashes + index * LEVELS + level), tl.load(groups.reach + index)
    members, rows, leaders = level * 0, level * 0, level * 0 + index
    for start in range(0, tl.where(reach > 0, size, 0), 64):
        other = start + tl.arange(0, 64)[:, None]
        same = (other < size) & (tl.load(groups.hashes + other * LEVELS + level[None, :], other < size) == own[None, :])
        members += tl.sum(same.to(tl.int32), 0)
        rows += tl.sum(tl.where(same, tl.load(groups.rows + other, other < size), 0), 0)
        leaders = tl.minimum(leaders, tl.min(tl.where(same, other, index), 0))
    gains = _saving(_tiles_at(level), members, rows, config) / tl.maximum(members, 1)
    best, gains_any = tl.argmax(gains, 0), tl.max(gains) > 0
    leader = tl.sum(tl.where(level == best, leaders, 0))

    reach = tl.where(gains_any, tl.minimum(reach, tl.load(groups.reach + leader)), 0)
    pages, leading = page_table + index.to(tl.int64) * table_stride, page_table + leader.to(tl.int64) * table_stride
    end = tl.cdiv(reach * TILE, PAGE_SIZE)
    alike = end
    for start in range(0, end, ENTRIES):
        entry = start + tl.arange(0, ENTRIES)
        differs = tl.load(pages + entry, entry < end, 0) != tl.load(leading + entry, entry < end, 0)
        alike = tl.minimum(alike, tl.min(tl.where(differs, entry, end)))
    tl.store(groups.choice + index, tl.where(gains_any, leader * LEVELS + best, -1 - index))
    tl.store(groups.common + index, tl.minimum(alike * PAGE_SIZE // TILE, reach))


@triton.jit(do_not_specialize=["size"])
def count_members(size: tl.tensor, groups: Groups) -> None:
    """A group shares what all of its members have in common with its leader, who may have chosen another."""
    index = tl.program_id(0)
    choice, tiles = tl.load(groups.choice + index), tl.load(groups.common + index)
    first, offset, members, group_rows = index, index * 0, index * 0, index * 0
    for start in range(0, size, CHUNK):
        other = start + tl.arange(0, CHUNK)
        same = (other < size) & (tl.load(groups.choice + other, other < size) == choice)
        rows = tl.load(groups.rows + other, same, 0)
        first = tl.minimum(first, tl.min(tl.where(same, other, index)))
        offset += tl.sum(tl.where(other < index, rows, 0))
        members += tl.sum(same.to(tl.int32))
        group_rows += tl.sum(rows)
        tiles = tl.minimum(tiles, tl.min(tl.load(groups.common + other, same, MOST_TILES)))
    tl.store(groups.first + index, first)
    tl.store(groups.offset + index, offset)
    tl.store(groups.members + index, members)
    tl.store(groups.group_rows + index, group_rows)
    tl.store(groups.tiles + index, tiles)


@triton.jit(do_not_specialize=["size", "max_rows"])
def list_groups(size: tl.tensor, max_rows: tl.tensor, groups: Groups, config: PlanConfig) -> None:
    """One program lists the groups that save something, until they have `max_rows` rows.

    Any sharing makes each worker start one more piece, so all of them together must save more than that.
    """
    count, passed, placed = tl.zeros([], tl.int32), tl.zeros([], tl.int32), tl.zeros([], tl.int32)
    saved = tl.zeros([], tl.float32)
    for start in range(0, size, CHUNK):
        index = start + tl.arange(0, CHUNK)
        opens = tl.load(groups.first + index, index < size, -1) == index
        rows, members = tl.load(groups.group_rows + index, opens, 0), tl.load(groups.members + index, opens, 0)
        saving = _saving(tl.load(groups.tiles + index, opens, 0), members, rows, config)
        rows = tl.where(saving > 0, rows, 0)
        end = passed + tl.cumsum(rows)
        shares = (saving > 0) & (end <= max_rows)
        tl.store(groups.place + index, tl.where(shares, end - rows, -1), index < size)
        tl.store(groups.listed + count + tl.cumsum(shares.to(tl.int32)) - 1, index, shares)
        count, passed = count + tl.sum(shares.to(tl.int32)), passed + tl.sum(rows)
        placed, saved = placed + tl.sum(tl.where(shares, rows, 0)), saved + tl.sum(tl.where(shares, saving, 0.0))
    pays = saved > config.workers * config.start_cost
    tl.store(groups.totals, tl.where(pays, count, 0))
    tl.store(groups.totals + 1, tl.where(pays, placed, 0))


@triton.jit
def _saving(tiles: tl.tensor, members: tl.tensor, rows: tl.tensor, config: PlanConfig) -> tl.tensor:
    """In tiles of one request."""
    blocks = tl.cdiv(rows, config.block_rows)
    return (
        tiles * (members - blocks * config.group_cost) - blocks * config.start_cost - members - rows * config.row_cost
    )


@triton.jit
def _tiles_at(level: tl.tensor) -> tl.tensor:
    return (4 + (level & 3)) << (level >> 2)


@triton.jit
def _mix(page: tl.tensor, entry: tl.tensor) -> tl.tensor:
    """31 bits that depend on a page and on its place. The hash of a prefix is their sum."""
    bits = (page.to(tl.int64) + (entry.to(tl.int64) << 32)) * 0x2545F4914F6CDD1D
    return ((bits ^ bits >> 29) * 0x2545F4914F6CDD1D) >> 33 & 0x7FFFFFFF
