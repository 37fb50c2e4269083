"""A kernel family is one class in a list: the ops need no other change to choose it, plan for it and launch it."""

import pytest

import mla_core as mla
from mla_core.absorbed import families as absorbed
from mla_core.expanded import families as expanded
from mla_core.runtime import binding
from mla_core.testing.cases import DecodeCase
from mla_core.testing.measures import same_bits
from tests.public.calls import arguments_of, make_scene


@pytest.fixture(autouse=True)
def afresh():
    binding.forget()
    yield
    binding.forget()


def test_a_decode_family_chooses_its_shapes_and_its_workers(device, monkeypatch):
    launched = []

    class Narrow(absorbed.Portable):
        name = "narrow"

        def obstacle(self, shape):
            return "it takes only a latent of 64" if shape.spec.latent_dim != 64 else None

        def plan_config(self, spec, gpu):
            return super().plan_config(spec, gpu)._replace(workers=3)

        def attend(self, *arguments):
            launched.append(arguments[-1].workers)
            super().attend(*arguments)

    monkeypatch.setattr(absorbed, "FAMILIES", (Narrow(), absorbed.Portable()))
    suited, other = (mla.choose_decode(mla.CacheSpec(latent_dim=width), 4, device=device) for width in (64, 128))
    assert suited.family == "narrow" and suited.config.startswith("3 workers")
    assert (other.family, other.reason) == ("portable", "it takes only a latent of 64")
    case = DecodeCase(mla.CacheSpec(latent_dim=64), 4, [300, 5], 1, device)
    case.verify(*case.decode())
    assert launched == [3]


def test_a_prefill_family_that_is_passed_over_says_why(device, monkeypatch):
    class Fussy(expanded.Portable):
        def obstacle(self, operands):
            return f"it takes no values of {operands.widths[2]}"

    arguments = arguments_of("prefill", make_scene(device)) | {"out": None}
    monkeypatch.setenv("MLA_KERNELS", "portable")
    want = mla.prefill(**arguments)
    binding.forget()
    monkeypatch.setattr(expanded, "FAMILIES", (Fussy(), *expanded.FAMILIES))
    with pytest.warns(UserWarning, match="slower portable kernel: it takes no values of 64"):
        assert all(map(same_bits, mla.prefill(**arguments), want))
