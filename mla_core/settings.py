"""The only reader of environment variables. Values ignore letter case and surrounding spaces."""

from collections.abc import Collection

from triton import knobs

_SWITCH = {
    "1": True,
    "on": True,
    "true": True,
    "yes": True,
    "0": False,
    "off": False,
    "false": False,
    "no": False,
}


def kernels() -> str:
    """`MLA_KERNELS`: "auto", "portable" or "torch"."""
    return _choice("MLA_KERNELS", ("auto", "portable", "torch"), default="auto")


def cache_layout() -> str:
    """`MLA_CACHE_LAYOUT`: the layout in an engine."""
    return _choice("MLA_CACHE_LAYOUT", ("plain", "segmented", "shuffled"), default="plain")


def page_size() -> int | None:
    """`MLA_PAGE_SIZE`: the page size in an engine whose own flag is not given."""
    value = _read("MLA_PAGE_SIZE")
    if value and not (value.isdecimal() and int(value) > 0):
        raise ValueError(f"MLA_PAGE_SIZE is {value!r}; it must be a whole number of tokens, from 1")
    return int(value) if value else None


def fp8_query() -> bool | None:
    """`MLA_FP8_QUERY`: whether an adapter quantises the query over an FP8 cache; None for "auto"."""
    return _SWITCH.get(_choice("MLA_FP8_QUERY", ("auto", *_SWITCH), default="auto"))


def share_prefixes() -> bool:
    """`MLA_SHARE_PREFIXES`: whether an adapter reads and expands once what requests have in the same pages."""
    return _SWITCH[_choice("MLA_SHARE_PREFIXES", _SWITCH, default="1")]


def check_values() -> bool:
    """`MLA_CHECK`: whether page ids, lengths and slots are checked too, at the cost of a sync."""
    return _SWITCH[_choice("MLA_CHECK", _SWITCH, default="0")]


def _snapshot() -> tuple[str | None, str | None]:
    """The variables that an op depends on, unparsed. Every call takes one, so it avoids the slower `os.environ`."""
    return knobs.getenv("MLA_KERNELS"), knobs.getenv("MLA_CHECK")


def _read(name: str) -> str:
    return knobs.getenv(name, "").strip().lower()


def _choice(name: str, choices: Collection[str], default: str) -> str:
    value = _read(name) or default
    if value not in choices:
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}")
    return value
