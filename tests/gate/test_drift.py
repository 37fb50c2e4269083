"""The plugins still fit the engines that are installed. No engine starts, and no GPU is needed."""

import abc
import contextlib
import functools
import importlib
import inspect
import itertools
import pkgutil
import re
import sys

import pytest

from tests.gate import drift

each_engine = pytest.mark.parametrize("engine", ["vllm", "sglang"])
NAMES = {"vllm": "vLLM", "sglang": "SGLang"}


def in_engine(engine, job, log):
    from ci.gate import engines

    return engines.ENGINES[engine].runner._replace(prepare=None).run(job, log=log, seconds=600)


@pytest.fixture
def fresh(host, tmp_path):
    """Calls a function in a new process, which has not loaded the plugin."""

    def fresh(function, engine, *arguments):
        try:
            return host(engine, in_engine, engine, functools.partial(function, engine, *arguments), tmp_path / "log")
        finally:
            with contextlib.suppress(FileNotFoundError):
                print((tmp_path / "log").read_text())

    return fresh


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    pytest.importorskip("transformers")
    from ci.models import checkpoints

    return checkpoints.deepseek(tmp_path_factory.mktemp("model"))


def configure(engine, model, backend):
    """What an engine does with its flags before it loads a model, the import of the chosen backend included."""
    if engine == "vllm":
        from vllm import EngineArgs

        from ci.engines.vllm.engine import OPTIONS

        config = EngineArgs(str(model), **OPTIONS | {"attention_backend": backend}).create_engine_config()
        config.attention_config.backend.get_class()
    else:
        from sglang.srt.plugins import load_plugins
        from sglang.srt.server_args import ServerArgs

        from ci.engines.sglang.engine import OPTIONS

        load_plugins()
        ServerArgs(model_path=str(model), **OPTIONS | {"attention_backend": backend}).resolve_once()


def backend_name(engine, on):
    return "mla_core" if on else {"vllm": "TRITON_MLA", "sglang": "triton"}[engine]


def import_everything(engine, model, on):
    configure(engine, model, backend_name(engine, on))
    before = {name for name in sys.modules if name.split(".")[0] in ("mla_core", f"mla_{engine}")}
    return before, {module.__name__ for module in drift.modules(engine)}


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("on", [True, False], ids=["on", "off"])
def test_every_module_imports(engine, on, fresh, model):
    before, imported = fresh(import_everything, engine, model, on)
    assert f"mla_{engine}.backend.attention" in imported
    assert "mla_core" in before if on else before == {f"mla_{engine}"}


def problems_before_and_after_a_change(engine):
    """The second list is for an engine that has changed in each way that can be noticed."""
    found = drift.problems(engine)
    if engine == "vllm":
        from vllm.model_executor.layers.attention import mla_attention as theirs

        theirs.MLACommonImpl.forward_mqa = lambda self, q, sinks, kv_cache, attn_metadata, layer: None
        for base in theirs.MLACommonMetadataBuilder.__mro__:
            if "build" in vars(base):
                del base.build
        theirs.MLACommonMetadataBuilder.__init__ = lambda self, spec, names, config, device, metadata_cls=None: None
        sparse = importlib.import_module("mla_vllm.backend.sparse").SparseMLACommonMetadataBuilder
        sparse.__init__ = lambda self, spec, names, config, device, kernel_block_size: None
        theirs.MLAAttention._use_sparse_mha = lambda self, metadata, tokens: None
        del theirs._get_kv_b_proj_input_dtype
        gone = "_k_scale"
    else:
        from sglang.srt.mem_cache import memory_pool
        from sglang.srt.speculative import draft_utils, eagle_worker_v2

        del memory_pool.MLATokenToKVPool.move_kv_cache
        memory_pool.HybridLinearKVPool.move_kv_cache = lambda self, targets, sources, layers: None
        del draft_utils.DraftBackendFactory._create_backend
        eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs = lambda self, phase: None
        gone = "prepare_prefill_qkv|_apply_target"
    sources = drift._sources(engine)
    sources[:] = [re.sub(gone, "renamed", text) if any(map(text.count, gone.split("|"))) else text for text in sources]
    return found, drift.problems(engine)


NOTICED = {
    "vllm": [
        "Impl.forward_mqa no longer fits",
        "Builder.build overrides nothing",
        "Builder.__init__ no longer fits MLACommonMetadataBuilder",
        "SparseBuilder.__init__ no longer fits",
        "has no _k_scale",
        "_takes_shared_forward no longer fits",
        "mla_attention._get_kv_b_proj_input_dtype is gone",
    ],
    "sglang": [
        "MLATokenToKVPool has no move_kv_cache",
        "_move no longer fits HybridLinearKVPool.move_kv_cache",
        "_create_backend is gone",
        "no longer fits sglang.srt.speculative.eagle_worker_v2.EagleDraftWorker._capture_cuda_graphs(self, phase)",
        "prepare_prefill_qkv overrides nothing",
        "has no _apply_target",
    ],
}


@pytest.mark.slow
@each_engine
def test_every_override_and_hook_fits_and_a_change_would_show(engine, fresh):
    found, after_a_change = fresh(problems_before_and_after_a_change, engine)
    assert found == []
    assert [words for words in NOTICED[engine] if words not in "\n".join(after_a_change)] == []


@pytest.mark.parametrize(
    ("ours", "theirs", "fitting"),
    [
        (lambda q, cache: 0, lambda query, kv_cache: 0, True),
        (lambda b, a, **unused: 0, lambda a, b, c: 0, True),
        (lambda q, *args, **options: 0, lambda q, k, *, v: 0, True),
        (lambda q, *, rope: 0, lambda q, **options: 0, True),
        (lambda q, k: 0, lambda q, k, sinks=None: 0, False),
        (lambda q, k, v: 0, lambda q, k: 0, False),
        (lambda q, k, scale=1: 0, lambda q, sinks, k: 0, False),
        (lambda q, *, rope: 0, lambda q, *, q_rope: 0, False),
    ],
)
def test_what_counts_as_fitting(ours, theirs, fitting):
    assert drift.fits(ours, inspect.signature(theirs)) == fitting


def configure_as(engine, model, version, on, missing=None):
    """Returns the error, if there is one. `missing` is a name that this release does not have."""
    importlib.import_module(engine).__version__ = version
    if missing:
        module, _, name = missing.rpartition(".")
        delattr(pkgutil.resolve_name(module), name)
    try:
        configure(engine, model, backend_name(engine, on))
        if engine == "sglang" and on and missing:  # Only a worker imports the backend.
            pkgutil.resolve_name("sglang.srt.layers.attention.attention_registry").ATTENTION_BACKENDS["mla_core"](None)
    except ImportError as error:
        return str(error)


USED_BY_THE_BACKEND = {
    "vllm": "vllm.v1.attention.backend.max_decode_query_len",
    "sglang": "sglang.srt.layers.attention.base_attn_backend.AttentionBackend",
}
USED_TO_REGISTER = {
    "vllm": "vllm.v1.attention.backends.registry.register_backend",
    "sglang": "sglang.srt.arg_groups.choices.add_attention_backend_choices",
}


def refusal(engine, version):
    works = (
        rf"works with {NAMES[engine]} ([\d.]+), but not with {version} \(.*\): install {engine}==\1 or drop the flag"
    )
    return re.compile(works)


@pytest.mark.slow
@pytest.mark.parametrize(("engine", "version"), [*itertools.product(NAMES, ["99.0.0", "0.1.dev1"]), ("vllm", "0.34.0")])
def test_an_untested_release_gets_one_warning(engine, version, fresh, model, tmp_path):
    assert fresh(configure_as, engine, model, version, True) is None
    (advice,) = re.findall(rf"was tested with \w+ [\d.]+, and this is {version}(.*)", (tmp_path / "log").read_text())
    assert engine != "vllm" or "`mla-core check`" in advice


@pytest.mark.slow
@each_engine
@pytest.mark.parametrize("version", ["0.9.2", "99.0.0"])
def test_an_incompatible_release_is_told_which_works(engine, version, fresh, model):
    missing = USED_BY_THE_BACKEND[engine] if version == "99.0.0" or engine == "vllm" else None
    assert refusal(engine, version).search(fresh(configure_as, engine, model, version, True, missing))


def configure_with_a_new_abstract_method(engine, model):
    from vllm.model_executor.layers.attention.mla_attention import MLACommonImpl

    MLACommonImpl.forward_decode = abc.abstractmethod(lambda self: None)
    abc.update_abstractmethods(MLACommonImpl)
    return configure_as(engine, model, "99.0.0", True)


@pytest.mark.slow
def test_a_vllm_that_imports_but_does_not_fit_is_told_which_works(fresh, model):
    error = fresh(configure_with_a_new_abstract_method, "vllm", model)
    assert refusal("vllm", "99.0.0").search(error) and "Impl lacks forward_decode" in error


def call_with_a_bad_argument(engine, model):
    assert configure_as(engine, model, "99.0.0", True) is None
    pkgutil.resolve_name("mla_vllm.backend.attention.Backend").supports_compute_capability(None)


@pytest.mark.slow
def test_an_untested_vllm_is_not_blamed_for_other_errors(fresh, model):
    with pytest.raises(AttributeError, match=r"^'NoneType' object has no attribute 'major'"):
        fresh(call_with_a_bad_argument, "vllm", model)


@pytest.mark.slow
@each_engine
def test_an_incompatible_release_still_starts_without_the_flag(engine, fresh, model, tmp_path):
    assert fresh(configure_as, engine, model, "0.9.2", False, USED_TO_REGISTER[engine]) is None
    assert refusal(engine, "0.9.2").search((tmp_path / "log").read_text())
