"""An index cache is a plain tensor, as the engines hold it. This checks one, and describes it to the kernels."""

import torch

from mla_core.formats import index_keys
from mla_core.formats.index_keys import KEY_BYTES
from mla_core.formats.spec import MAX_PAGE_SIZE
from mla_core.formats.tokens import Scaling
from mla_core.kernels.common.paging import Pool
from mla_core.runtime import checks
from mla_core.runtime.launch import UNSCALED, constants


def check_cache(index_cache: torch.Tensor) -> None:
    checks.tensor("index_cache", index_cache, ("pages", "page_size", KEY_BYTES), (torch.uint8,))
    pages, page_size, _ = index_cache.shape
    checks.integer("the page size of index_cache", page_size, 1, MAX_PAGE_SIZE)
    stride = index_cache.stride(0)
    if not index_cache[:1].is_contiguous() or (pages > 1 and stride < page_size * KEY_BYTES):
        raise ValueError(
            f"index_cache has strides {index_cache.stride()}; "
            f"they must be ({page_size * KEY_BYTES} or more, {KEY_BYTES}, 1)"
        )
    if (index_cache.data_ptr() | stride) % 4:
        raise ValueError(
            f"index_cache has address {index_cache.data_ptr():#x} and page stride {stride}; "
            "its scales are torch.float32, so both must be multiples of 4"
        )


def pool_of(index_cache: torch.Tensor) -> Pool:
    page_size = index_cache.shape[1]
    layout = constants((page_size, KEY_BYTES, *index_keys.segments(page_size), Scaling(index_keys.LEAST_EXPONENT)))
    return Pool(index_cache, index_cache.stride(0), UNSCALED, *layout)
