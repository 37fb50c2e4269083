"""Every trial of every feature, with many seeds."""

import pytest

from mla_core.testing.features import FEATURES
from mla_core.testing.trials import (
    Draw,
    decode,
    out_of_range,
    prefill,
    projections,
    sharing,
    sink,
    sparse,
    sparse_options,
)

pytestmark = [pytest.mark.gpu, pytest.mark.slow]

# Any other GPU runs the portable kernels anyway.
TRIALS = [
    pytest.param(trial, "portable", id=f"{feature}-{index}-portable", marks=pytest.mark.hopper)
    for feature, trials in FEATURES.items()
    for index, trial in enumerate(trials)
    if trial.func in (decode, sharing, sparse, sparse_options, prefill, sink, out_of_range, projections)
]
TRIALS += [
    pytest.param(trial, "auto", id=f"{feature}-{index}")
    for feature, trials in FEATURES.items()
    for index, trial in enumerate(trials)
]
SEEDS = -(-5000 // len(TRIALS))


@pytest.mark.parametrize(("trial", "family"), TRIALS)
def test_matches_the_reference(trial, family, device, monkeypatch):
    monkeypatch.setenv("MLA_KERNELS", family)
    first, failures = SEEDS * [case.values[:2] for case in TRIALS].index((trial, family)), []
    for seed in range(first, first + SEEDS):
        try:
            trial(Draw(seed, device))
        except AssertionError as error:
            failures.append(f"seed {seed}: {error}")
    assert not failures, "\n".join(failures)
