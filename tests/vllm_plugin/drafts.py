"""What dense and sparse engines alike must show under speculative decoding."""


def accepted_shares(llm):
    """At each depth, the share of drafts that was accepted."""
    metrics = {metric.name.removeprefix("vllm:spec_decode_"): metric for metric in llm.get_metrics()}
    return [count / metrics["num_drafts"].value for count in metrics["num_accepted_tokens_per_pos"].values]


def assert_accepted_at_every_depth(name, shares):
    """The output cannot show a fault in the drafter's attention, since wrong drafts are only rejected."""
    print(f"{name}: accepted {shares}")
    assert len(shares) == 3, shares
    assert all(0.6 ** (depth + 1) < share < 1 for depth, share in enumerate(shares)), shares


def assert_some_replay_is_ragged(replays):
    assert any(len(set(lengths) - {0}) > 1 for lengths in replays), replays
