import pytest

from mla_core import settings

READERS = {
    "MLA_KERNELS": settings.kernels,
    "MLA_CACHE_LAYOUT": settings.cache_layout,
    "MLA_PAGE_SIZE": settings.page_size,
    "MLA_FP8_QUERY": settings.fp8_query,
    "MLA_SHARE_PREFIXES": settings.share_prefixes,
    "MLA_CHECK": settings.check_values,
}
DEFAULTS = ["auto", "plain", None, None, True, False]


@pytest.mark.parametrize(("name", "default"), list(zip(READERS, DEFAULTS, strict=True)))
def test_unset_or_blank_is_the_default(name, default, monkeypatch):
    monkeypatch.delenv(name, raising=False)
    assert READERS[name]() == default
    monkeypatch.setenv(name, " ")
    assert READERS[name]() == default


@pytest.mark.parametrize(
    ("name", "typed", "value"),
    [
        ("MLA_KERNELS", " Portable", "portable"),
        ("MLA_KERNELS", "TORCH", "torch"),
        ("MLA_CACHE_LAYOUT", "Shuffled ", "shuffled"),
        ("MLA_PAGE_SIZE", " 480 ", 480),
        ("MLA_FP8_QUERY", "ON", True),
        ("MLA_FP8_QUERY", "off", False),
        ("MLA_FP8_QUERY", "Auto", None),
        ("MLA_SHARE_PREFIXES", " No", False),
        ("MLA_CHECK", "1", True),
        ("MLA_CHECK", "False", False),
    ],
)
def test_values_as_people_type_them(name, typed, value, monkeypatch):
    monkeypatch.setenv(name, typed)
    assert READERS[name]() == value


@pytest.mark.parametrize(
    ("name", "typed", "hint"),
    [
        ("MLA_KERNELS", "cuda", "auto, portable, torch"),
        ("MLA_CACHE_LAYOUT", "tiled", "plain, segmented, shuffled"),
        ("MLA_PAGE_SIZE", "0", "from 1"),
        ("MLA_PAGE_SIZE", "-16", "from 1"),
        ("MLA_PAGE_SIZE", "6.4", "whole number"),
        ("MLA_FP8_QUERY", "maybe", "auto"),
        ("MLA_SHARE_PREFIXES", "auto", "on"),
        ("MLA_CHECK", "2", "1"),
    ],
)
def test_bad_value(name, typed, hint, monkeypatch):
    monkeypatch.setenv(name, typed)
    with pytest.raises(ValueError, match=f"{name} is '{typed}'; .*{hint}"):
        READERS[name]()
