"""What each format's rounding costs attention. `python -m mla_core.testing.rounding` prints the manual's table."""

import torch

from mla_core.formats.spec import CacheSpec
from mla_core.reference import cache as reference
from mla_core.runtime.checks import FP8
from mla_core.testing.measures import relative_error
from mla_core.testing.numerics import NUMERICS
from mla_core.testing.pools import OTHER_TOKENS

KEYS, ROWS, SHARPNESS = 4096, 256, 3.0
COLUMNS = 448  # Of the output. In a key with no rope part, the rest would hold the constants and the sink's channel.
KINDS = ("gaussian", "outliers", "constant rope", "sink first")
TOKENS = {
    "bf16": CacheSpec(),
    "FP8": CacheSpec(dtype=FP8),
    "656": CacheSpec(dtype=FP8, format="fp8_ds_mla"),
    **OTHER_TOKENS,
}


def errors(spec: CacheSpec, numerics: str) -> tuple[float, float]:
    """The relative errors of the stored latents and of attention over the stored keys, both in float32."""
    generator, scale = torch.Generator().manual_seed(0), SHARPNESS * spec.width**-0.5
    keys, q = (torch.randn(count, spec.width, generator=generator) for count in (KEYS, ROWS))
    NUMERICS[numerics].keys(keys, scale)
    NUMERICS[numerics].queries(q)
    stored = torch.cat(reference.decode(spec, reference.encode(spec, keys)), 1)
    got, want = ((q @ own.T * scale).softmax(1) @ own[:, :COLUMNS] for own in (stored, keys))
    return relative_error(stored[:, :COLUMNS], keys[:, :COLUMNS]), relative_error(got, want)


def table() -> str:
    rows = [["Token", "Latents, gaussian", *(f"Output, {kind}" for kind in KINDS)]]
    for name, spec in TOKENS.items():
        measured = [errors(spec, kind) for kind in KINDS]
        rows.append([name, *(f"{error:#.2g}" for error in (measured[0][0], *(output for _, output in measured)))])
    header, *lines = (f"| {' | '.join(row)} |" for row in rows)
    return "\n".join([header, "|---" * len(rows[0]) + "|", *lines])


if __name__ == "__main__":
    print(table())
