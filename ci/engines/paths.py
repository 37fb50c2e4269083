"""For an engine under test: lets short prompts meet every path, and shows which prefixes were shared."""

from typing import Any

from ci.models.agreement import SHARED_TOKENS


def expand_sooner() -> None:
    """Moves the break-even down to 100 new tokens, or to 20 over the prefix of `agreement.sharers`."""
    from mla_core.tuning import prefill as tuning

    class Costs(tuning.Costs):
        def absorbed(self, query_len: Any, prefix_len: Any) -> Any:
            return query_len * query_len

        def expanded(self, query_len: Any, prefix_len: Any, shared: Any = 0) -> Any:
            return query_len * (100 - 80 * (prefix_len >= SHARED_TOKENS))

        def expansion(self, keys: Any) -> Any:
            return 0

    vars(tuning).update(Costs=Costs, EXTEND_START=0, SECOND_PATH=0, WORTH_A_SYNC=1)


def shared_rows(builder: Any) -> int:
    """How many rows read a prefix together in a builder's latest step."""
    from mla_core.absorbed.sharing import read_groups

    return int(read_groups(builder.groups).totals[1]) if builder.shares_prefixes else 0
