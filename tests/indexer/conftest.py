import pytest

from mla_core.runtime import binding
from mla_core.tuning import indexer as tuning


@pytest.fixture
def tiles(monkeypatch):
    """Call it to change the tuning. With small lists, a few hundred keys meet all that otherwise takes 50,000."""
    scoring, selection = tuning.scoring, tuning.selection

    def change(lists, segment=128, chunk=128, **score):
        def select(top_k):
            return selection(top_k)._replace(chunk=chunk, room=-(-top_k // chunk) * chunk, segment=segment)

        monkeypatch.setattr(tuning, "MAX_LISTS", lists)
        monkeypatch.setattr(tuning, "scoring", lambda *shape: scoring(*shape)._replace(**{"least_part": 64} | score))
        monkeypatch.setattr(tuning, "selection", select)
        binding.forget()

    yield change
    binding.forget()
