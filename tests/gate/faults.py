"""Faults that attention code really gets, planted in the process of a smoke case."""

import functools
import importlib
import inspect
import os
import signal
import time
from types import SimpleNamespace
from unittest import mock


def before(owner, name, change):
    """`change` gets the arguments of each call as attributes, and may replace them."""
    original = getattr(owner, name)

    def changed(*args, **options):
        call = SimpleNamespace(**inspect.signature(original).bind(*args, **options).arguments)
        change(call)
        return original(**vars(call))

    setattr(owner, name, changed)


def sharpen(call):
    call.scale *= 1.1


def softmax_scale(mla):
    for user in (mla, importlib.import_module("mla_core.layer.attention")):
        before(user, "decode", sharpen)


def causal_mask(mla):
    """In `decode`, no token sees itself."""

    def shorten(call):
        call.kv_lens = (call.kv_lens - 1).clamp(min=0)

    before(mla.MetadataBuilder, "build", shorten)


def swapped_pages(mla):
    """Two requests read each other's first page, which both have filled."""

    def swap(call):
        call.page_table = table = call.page_table.clone()
        pair = (call.kv_lens >= call.self.spec.page_size).nonzero()[:2, 0]
        table[pair, 0] = table[pair.flip(0), 0]

    before(mla.MetadataBuilder, "build", swap)


def softmax_scale_in_prefill(mla):
    before(importlib.import_module("mla_core.expanded.extend"), "prefill", sharpen)


def causal_mask_in_prefill(mla):
    """Each query gets the mask of the one after it."""
    user = importlib.import_module("mla_core.expanded.extend")
    prefill = user.prefill

    def one_too_many(q, *args, causal=True, **options):
        out, lse = prefill(q.roll(int(causal), 0), *args, causal=causal, **options)
        return out.copy_(out.roll(-int(causal), 0)), lse.roll(-int(causal), 0)

    user.prefill = one_too_many


def swapped_pages_in_prefill(mla):
    """`extend` takes a request's last full page for the first of its prefix."""

    def swap(call):
        call.page_table = call.page_table.clone()
        for row, new, prefix in zip(call.page_table, call.query_lens, call.prefix_lens, strict=True):
            pair = [0, max(int(prefix + new) // call.spec.page_size - 1, 0)]
            row[pair] = row[pair[::-1]]

    before(mla.ExtendPlan, "__init__", swap)


def rope_style(mla):
    def flip(call):
        object.__setattr__(call.self, "style", {"neox": "gptj", "gptj": "neox"}[call.self.style])

    before(mla.Rotary, "__post_init__", flip)


def fp8_scale(mla):
    """Writers and readers both drop it, which is the harder fault to see."""
    before(mla.KVCache, "__init__", lambda call: vars(call).pop("scale", None))


def not_a_number(mla):
    before(mla.Rotary, "__post_init__", lambda call: call.self.cos_sin[7].fill_(float("nan")))


def segfault(mla):
    os.kill(os.getpid(), signal.SIGSEGV)


def exception(mla):
    raise RuntimeError("\x1b[31mout of\nmemory <&>")


def hang(mla):
    time.sleep(600)


def answer_with(fault, *arguments):
    import mla_core
    from ci.gate import smoke

    if fault:
        fault(mla_core)
    return smoke.answer(*arguments)


def run_gate_with(fault, arguments):
    from ci import accuracy
    from ci.gate import smoke

    with mock.patch.object(smoke, "answer", functools.partial(answer_with, fault)):
        return accuracy.main(list(map(str, arguments)))
