"""The calls that meet every config which the tuning can choose. They are found by asking it about every shape."""

import functools
import itertools
import random
from typing import NamedTuple

import torch

from mla_core import CacheSpec
from mla_core.absorbed.families import FAMILIES
from mla_core.expanded.prefill import MAX_KEY_WIDTH, MAX_VALUE_WIDTH
from mla_core.formats.spec import LATENT_DIMS, ROPE_DIMS
from mla_core.runtime.devices import A40
from mla_core.testing.offline import GPUS
from mla_core.testing.pools import OTHER_TOKENS
from mla_core.tuning import decode as decode_tuning
from mla_core.tuning import prefill as prefill_tuning

BF16, FP16, FP8 = torch.bfloat16, torch.float16, torch.float8_e4m3fn
PACKED = CacheSpec(dtype=FP8, format="fp8_ds_mla")
VARIANTS = ("dense", "tree", "shard", "invariant", "sparse")
PAGES = [("plain", 64), ("segmented", 32), ("plain", 16), ("plain", 7), ("plain", 1), ("shuffled", 64)]
NAMES = {BF16: "bf16", FP16: "fp16", FP8: "fp8"}


def best_family(gpu):
    return "hopper" if gpu.arch == "sm90" else "portable"


def name_of(spec):
    dtype = f"packed{spec.stored_width}" if spec.is_packed else NAMES[spec.dtype]
    return f"{dtype}-{spec.latent_dim}+{spec.rope_dim}-{spec.layout}{spec.page_size}"


class Decode(NamedTuple):
    arch: str
    spec: CacheSpec
    query_dtype: torch.dtype
    heads: int
    variant: str = "dense"

    def __str__(self):
        return f"{self.arch}-{name_of(self.spec)}-{NAMES[self.query_dtype]}-{self.heads}-{self.variant}"

    def shape(self):
        modes = "sparse" in self.variant, self.variant == "invariant"
        return decode_tuning.Shape(
            self.spec, self.heads, self.query_dtype, *modes, self.heads * ("sharing" in self.variant)
        )

    def choose(self, shape):
        """As outside the interpreter, which is on in this process."""
        return next(f for f in FAMILIES if f.arch in (None, self.arch) and not f.obstacle(shape))

    def family(self):
        return self.choose(self.shape()).name

    def configs(self):
        """Each with the width of the keys, or 0 if its shared memory does not depend on that."""
        gpu, shape = GPUS[self.arch], self.shape()
        usual = shape._replace(query_dtype=decode_tuning.query_dtypes(self.spec, gpu)[0])
        plan = self.choose(usual).plan_config(self.spec, gpu)
        config = self.choose(shape).config(shape, plan, gpu)
        if self.variant == "invariant":
            return {config.attend: self.spec.width, decode_tuning.invariant_combine_config(self.spec): 0}
        return {config.attend: self.spec.width, plan: 0, (type(config.attend), config.combine): 0}


class Prefill(NamedTuple):
    arch: str
    nope: int
    rope: int
    value: int

    def __str__(self):
        return f"{self.arch}-{self.nope}+{self.rope}-{self.value}"

    def widths(self):
        return self.nope + self.rope, self.nope, self.value

    def family(self):
        return best_family(GPUS[self.arch]) if prefill_tuning.hopper(*self.widths()) else "portable"

    def configs(self):
        """The tile, with the columns that a key and a value take. The rest of a config only repeats the widths."""
        if self.family() == "hopper":
            config = prefill_tuning.hopper(*self.widths())
            tile = config.keys, config.block_width
        else:
            config = prefill_tuning.portable(GPUS[self.arch], *self.widths())
            tile = config.rows, config.keys, config.warps, config.stages
        return {tile: self.nope + self.rope + self.value}


class Move(NamedTuple):
    arch: str
    spec: CacheSpec

    def __str__(self):
        return f"{self.arch}-{name_of(self.spec)}"


class Index(NamedTuple):
    arch: str
    heads: int
    page_size: int = 64
    all_ops: bool = False  # The others add nothing to `select_keys` but the cast to FP8, and a plain store.

    def __str__(self):
        return f"{self.arch}-{self.heads}-{self.page_size}"


# What the engines run most, and what comes closest to a limit.
USUAL_DECODES = [
    Decode("sm90", CacheSpec(), BF16, 128),
    Decode("sm90", CacheSpec(dtype=FP8), FP8, 128),
    Decode("sm90", CacheSpec(), BF16, 16, "sharing"),
    Decode("sm90", CacheSpec(dtype=FP8), BF16, 16, "sharing"),
    Decode("sm90", CacheSpec(dtype=FP8), BF16, 128),
    Decode("sm90", CacheSpec(1, dtype=FP8), FP8, 128),
    Decode("sm90", PACKED, BF16, 128, "sparse"),
]
OTHER_DECODES = [
    *(Decode("sm90", CacheSpec(), BF16, 128, variant) for variant in VARIANTS[1:]),
    *(Decode("sm90", CacheSpec(dtype=FP8), FP8, 128, variant) for variant in VARIANTS[1:]),
    Decode("sm90", PACKED, BF16, 16),
    Decode("sm90", PACKED, BF16, 128),
    Decode("sm90", CacheSpec(7, dtype=FP8, format="fp8_ds_mla"), BF16, 128),
    *(Decode("sm90", CacheSpec(dtype=dtype, layout="shuffled"), BF16, 128) for dtype in (BF16, FP8)),
    # A tree leaves the scorer the fewest registers, and a gather the loader.
    Decode("sm90", CacheSpec(16), BF16, 128, "tree"),
    Decode("sm90", CacheSpec(dtype=FP8, layout="shuffled"), BF16, 128, "tree"),
    # On each other GPU: DeepSeek's cache in FP8, and a variant.
    Decode("sm80", CacheSpec(dtype=FP8), FP8, 16, "tree"),
    Decode("sm80", CacheSpec(dtype=FP8), BF16, 16),
    Decode("sm80", CacheSpec(16, dtype=FP8), BF16, 16),
    Decode("sm80", CacheSpec(dtype=FP8, layout="shuffled"), FP16, 16, "shard"),
    Decode("sm80", PACKED, BF16, 16, "sparse"),
    Decode("sm89", CacheSpec(dtype=FP8), BF16, 16, "shard"),
    Decode("sm89", PACKED, FP16, 16),
    Decode("sm100", CacheSpec(dtype=FP8), BF16, 128, "invariant"),
    Decode("sm120", CacheSpec(16, dtype=FP8), BF16, 128, "sparse"),
    Decode("gfx942", CacheSpec(dtype=FP8), BF16, 128, "invariant"),
    Decode("gfx950", PACKED, BF16, 16, "tree"),
    *(Decode(arch, CacheSpec(), FP8, 64) for arch in ("sm80", "sm89")),
    Decode("sm90", OTHER_TOKENS["656-no-rope"], BF16, 64, "sparse"),
    # Options that the search below leaves out.
    Decode("sm90", CacheSpec(16), BF16, 32, "sharing-tree"),
    Decode("sm90", CacheSpec(dtype=FP8), FP8, 32, "sharing"),
    Decode("sm90", CacheSpec(dtype=FP8), BF16, 16, "sharing-tree"),
    Decode("sm80", CacheSpec(), BF16, 16, "sharing"),
    Decode("sm89", CacheSpec(dtype=FP8), BF16, 8, "sharing"),
    Decode("gfx942", CacheSpec(), BF16, 8, "sharing"),
    Decode("sm89", CacheSpec(), BF16, 16, "sparse-options"),
]
# Keys that are scaled as they are loaded take more shared memory than others with the same tiles.
SCALED_DECODES = [
    Decode("sm80", OTHER_TOKENS["584"], BF16, 32, "sparse"),
    Decode("sm89", OTHER_TOKENS["528"], BF16, 16, "sparse"),
    *(Decode("sm90", OTHER_TOKENS["584"], BF16, heads, "sparse-options") for heads in (16, 32, 128)),
    *(Decode("sm90", OTHER_TOKENS["352"], BF16, heads, "sparse") for heads in (16, 32, 128)),
    *(Decode("sm90", OTHER_TOKENS[name], BF16, heads, "sparse") for name, heads in (("528", 128), ("288", 16))),
    Decode("sm90", OTHER_TOKENS["352"], BF16, 128, "tree"),
    Decode("sm90", OTHER_TOKENS["584"], FP16, 16, "sparse"),
    Decode("sm100", OTHER_TOKENS["528"], BF16, 128, "sparse"),
    Decode("gfx942", OTHER_TOKENS["584"], BF16, 16, "sparse"),
]
USUAL_PREFILLS = [Prefill("sm90", 128, 64, 128), Prefill("sm90", 192, 64, 256)]
OTHER_PREFILLS = [
    Prefill("sm90", 64, 32, 64),
    Prefill("sm90", 64, 64, 128),
    *(Prefill(arch, 128, 64, 128) for arch in GPUS if arch != "sm90"),
]

# The configs of the ops that move rows follow from the widths alone, whatever the GPU. Each width is here once.
USUAL_MOVES = [Move("sm90", CacheSpec())]
OTHER_MOVES = [
    Move("sm80", CacheSpec(16, 256, 32, FP8, "shuffled")),
    Move("sm89", CacheSpec(16, 16, 16, FP8)),
    Move("sm100", CacheSpec(64, 32, 128, FP8, "segmented")),
    Move("sm120", CacheSpec(1, 64, 0, FP8)),
    Move("gfx942", CacheSpec(64, 128, 64, FP8, "shuffled")),
    Move("gfx950", CacheSpec(dtype=FP8)),
    *(Move(arch, PACKED) for arch in ("sm80", "sm90", "gfx942")),
    Move("sm80", OTHER_TOKENS["352"]),
    Move("sm90", OTHER_TOKENS["584"]),
]

# The indexer's config follows from the GPU and the heads. Past 64 heads it takes the most shared memory.
INDEXES = [
    Index("sm80", 64, all_ops=True),
    Index("sm86", 100),
    Index("sm89", 32, 16),
    Index("sm90", 32, all_ops=True),
    Index("sm90", 64),
    Index("sm100", 64),
    Index("sm120", 6, 7),
    Index("gfx942", 64),
    Index("gfx950", 32, 128, all_ops=True),
]
TARGETS = GPUS | {A40.arch: A40}


def completing(chosen, candidates):
    """The candidates that it takes, beside `chosen`, to meet every config of a GPU at the widest shape that gets it."""
    random.Random(0).shuffle(candidates)  # Spreads the dtypes, layouts and variants among the configs.
    meets = {call: {(call.arch, *item) for item in call.configs().items()} for call in [*chosen, *candidates]}
    widest = {need[:2]: need for need in sorted(set().union(*meets.values()), key=lambda need: need[2])}
    missing, added = set(widest.values()).difference(*(meets[call] for call in chosen)), []
    for least_width in (1, 0):  # Most plans and merges come along with some attention kernel.
        for call in candidates:
            if any(width >= least_width for *_, width in meets[call] & missing):
                added.append(call)
                missing -= meets[call]
    return sorted(added, key=str)


@functools.cache
def other_decodes():
    deepseek = [CacheSpec(size, dtype=dtype, layout=layout) for dtype in NAMES for layout, size in PAGES]
    widths = [CacheSpec(64, *widths) for widths in itertools.product(LATENT_DIMS, ROPE_DIMS, (BF16, FP8))]
    candidates = [
        Decode(arch, spec, query_dtype, heads, variant)
        for arch, gpu in GPUS.items()
        for spec in dict.fromkeys([*deepseek, PACKED, *widths])
        for query_dtype in decode_tuning.query_dtypes(spec, gpu)
        for heads in decode_tuning.BLOCK_ROWS
        for variant in VARIANTS
    ]
    return OTHER_DECODES + SCALED_DECODES + completing(USUAL_DECODES + OTHER_DECODES, candidates)


@functools.cache
def other_prefills():
    candidates = [
        Prefill(arch, nope, rope, value)
        for arch in GPUS
        for rope in ROPE_DIMS
        for nope in range(16, MAX_KEY_WIDTH - rope + 1, 16)
        for value in range(16, MAX_VALUE_WIDTH + 1, 16)
    ]
    return OTHER_PREFILLS + completing(USUAL_PREFILLS + OTHER_PREFILLS, candidates)
