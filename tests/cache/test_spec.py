import dataclasses

import pytest
import torch

import mla_core as mla

PACKED = {"dtype": torch.float8_e4m3fn, "format": "fp8_ds_mla"}


def test_defaults():
    spec = mla.CacheSpec()
    assert spec == mla.CacheSpec(page_size=64, latent_dim=512, rope_dim=64, dtype=torch.bfloat16, layout="plain")
    assert (spec.width, spec.is_fp8) == (576, False)
    assert mla.CacheSpec(dtype=torch.float8_e4m3fn).is_fp8


def test_is_frozen():
    with pytest.raises(dataclasses.FrozenInstanceError):
        mla.CacheSpec().page_size = 16


def test_layout_is_taken_as_people_type_it():
    assert {mla.CacheSpec(layout=" Segmented ")} == {mla.CacheSpec(layout="segmented")}


def test_packed_format():
    spec = mla.CacheSpec(dtype=torch.float8_e4m3fn, format=" FP8_ds_mla")
    assert spec == mla.CacheSpec(**PACKED) != mla.CacheSpec(dtype=torch.float8_e4m3fn)
    assert (spec.width, spec.stored_width, spec.is_fp8, spec.is_packed) == (576, 656, True, True)


@pytest.mark.parametrize(
    ("field", "error", "message"),
    [
        ({"page_size": 0}, ValueError, "page_size is 0; it must be from 1"),
        ({"page_size": 2**21}, ValueError, "page_size is 2097152"),
        ({"page_size": 16.0}, TypeError, "page_size must be an integer"),
        ({"page_size": True}, TypeError, "page_size must be an integer"),
        ({"page_size": 24, "layout": "shuffled"}, ValueError, "page_size is 24; .* multiple of 16"),
        ({"latent_dim": 576}, ValueError, "latent_dim is 576; .*512"),
        ({"latent_dim": 0}, ValueError, "latent_dim is 0"),
        ({"rope_dim": 63}, ValueError, "rope_dim is 63; .*64"),
        ({"dtype": torch.float8_e5m2}, TypeError, "dtype is torch.float8_e5m2; .*float8_e4m3fn"),
        ({"dtype": "bf16"}, TypeError, "dtype is 'bf16'"),
        ({"layout": "tiled"}, ValueError, "layout is 'tiled'; it must be plain, segmented or shuffled"),
        ({"layout": None}, TypeError, "layout must be a string"),
        ({"format": "packed"}, ValueError, "format is 'packed'; it must be uniform, fp8_ds_mla, nvfp4_ds_mla, "),
        ({"format": "fp8_ds_mla"}, ValueError, "dtype is torch.bfloat16; the fp8_ds_mla format needs torch.float8"),
        (PACKED | {"latent_dim": 256}, ValueError, "latent_dim is 256; the fp8_ds_mla format needs 512"),
        (PACKED | {"rope_dim": 32}, ValueError, "rope_dim is 32; the fp8_ds_mla format needs 0 or 64"),
        (PACKED | {"format": "nvfp4_ds_mla", "rope_dim": 0}, ValueError, "rope_dim is 0; the nvfp4_ds_mla .* 64"),
        (PACKED | {"format": "fp8_ds_mla_v4"}, ValueError, "rope_dim is 64; the fp8_ds_mla_v4 format needs 0"),
        (PACKED | {"layout": "segmented"}, ValueError, "layout is 'segmented'; the fp8_ds_mla format needs 'plain'"),
    ],
)
def test_bad_field(field, error, message):
    with pytest.raises(error, match=message):
        mla.CacheSpec(**field)
