"""Finds, by introspection, each place where a plugin leans on its engine, and says which no longer fit."""

import ast
import dataclasses
import functools
import importlib
import inspect
import pkgutil
import re
import textwrap
from inspect import Parameter
from pathlib import Path

# Overrides that the plugin also calls. If the engine dropped one, it would look like a method of the plugin's own.
ALSO_CALLED = {"vllm": {"get_name", "reserve_workspace", "do_kv_cache_update"}, "sglang": {"forward_decode"}}


def modules(engine):
    """Imports all of the plugin."""
    plugin = importlib.import_module(f"mla_{engine}")
    names = [module.name for module in pkgutil.walk_packages(plugin.__path__, f"{plugin.__name__}.")]
    return [plugin, *map(importlib.import_module, names)]


def problems(engine):
    return sorted(
        {*_overrides(engine), *_constructors(engine), *_hooks(engine), *_pools(engine), *_private_names(engine)}
    )


def _overrides(engine):
    """A member of a plugin's class overrides one of the engine's, or is the plugin's own, or the engine looks it up."""
    read, from_super = _attributes(engine)
    for cls in classes(engine):
        bases = [base for base in cls.__mro__ if _package(base) == engine]
        members = {name: owner for owner in cls.__mro__[::-1] if _is_ours(owner, engine) for name in vars(owner)}
        for name, owner in members.items():
            label, ours = f"{owner.__name__}.{name}", _function(vars(owner)[name])
            if name.startswith("__") or (ours and ours.__module__ != owner.__module__) or not (bases or ours):
                continue
            if base := next((base for base in bases if _declares(base, name)), None):
                theirs = _function(vars(base).get(name))
                if ours and theirs and not fits(ours, inspect.signature(theirs)):
                    yield f"{label} no longer fits {base.__name__}.{name}{_bare(theirs)}"
                if ours and name in read - from_super - ALSO_CALLED[engine]:
                    yield f"{name} overrides and is also called: add it to ALSO_CALLED"
            elif bases and name in from_super | ALSO_CALLED[engine]:
                yield f"{label} overrides nothing"
            elif name not in read or name in ALSO_CALLED[engine]:
                if not _is_looked_up(engine, name):
                    yield f"{label} overrides nothing"
                elif ours and not any(fits(ours, theirs) for theirs in _namesakes(engine, name)):
                    yield f"{label} fits none of the engine's methods of that name"


def _constructors(engine):
    """One of ours takes what its base's needs, and passes on only what that takes."""
    for cls in classes(engine):
        base = next((base for base in cls.__mro__ if _package(base) == engine and "__init__" in vars(base)), None)
        if not base or "__init__" not in vars(cls) or dataclasses.is_dataclass(cls):
            continue
        theirs = inspect.signature(base.__init__)
        needed = theirs.replace(parameters=[p for p in theirs.parameters.values() if p.default is p.empty])
        if not fits(cls.__init__, needed) or not all(_binds(call, theirs) for call in _super_calls(cls.__init__)):
            yield f"{cls.__name__}.__init__ no longer fits {base.__name__}.__init__{_bare(base.__init__)}"


def _super_calls(function):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    return [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func).startswith("super().")]


def _binds(call, signature):
    """A call with `*args` passes on whatever the engine gave."""
    try:
        signature.bind("self", *call.args, **{word.arg: word for word in call.keywords if word.arg})
    except TypeError:
        return any(isinstance(argument, ast.Starred) for argument in call.args)
    return True


def _pools(engine):
    """The plugin replaces methods on SGLang's pool itself, where no class shows them."""
    if engine != "sglang":
        return
    from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MLATokenToKVPool

    from mla_sglang.backend.attention import Backend, replace_row_methods

    for pool in (MLATokenToKVPool, HybridLinearKVPool):
        try:
            replace_row_methods(object.__new__(pool), Backend._move)
        except AttributeError as error:
            yield str(error)
        else:
            if not fits(Backend._move, inspect.signature(pool.move_kv_cache)):
                yield f"Backend._move no longer fits {pool.__name__}.move_kv_cache{_bare(pool.move_kv_cache)}"


def classes(engine):
    """A mixin is left to the classes that use it."""
    found = {cls for module in modules(engine) for _, cls in inspect.getmembers(module, inspect.isclass)}
    ours = [cls for cls in found if _is_ours(cls, engine)]
    return [cls for cls in ours if engine in map(_package, cls.__mro__) or not cls.__subclasses__()]


def hooks(engine):
    """Each table of hooks maps a dotted name under the engine's root to a function that wraps it."""
    tables = (table for module in modules(engine) for name, table in vars(module).items() if name.endswith("HOOKS"))
    root = {"vllm": "vllm", "sglang": "sglang.srt"}[engine]
    return {f"{root}.{target}": hook for table in tables for target, hook in table.items()}


def _hooks(engine):
    for name, hook in hooks(engine).items():
        try:
            target = inspect.unwrap(pkgutil.resolve_name(name))
        except (ImportError, AttributeError):
            yield f"{name} is gone"
        else:
            if not fits(functools.partial(hook, target), inspect.signature(target)):
                yield f"{hook.__name__} no longer fits {name}{_bare(target)}"


def _private_names(engine):
    """The private attributes that the plugin uses and does not make."""
    used, made = set(), set()
    for node in _nodes(engine):
        match node:
            case ast.Attribute(attr=name, ctx=ast.Store()) | ast.FunctionDef(name=name) | ast.Name(id=name):
                made.add(name)
            case ast.Attribute(attr=name) if re.fullmatch(r"_[a-z]\w*", name) and name not in ("_replace", "_asdict"):
                used.add(name)
    for name in used - made:
        if not _mentions(engine, rf"\b{name}\b", name):
            yield f"the engine has no {name}"


def fits(ours, theirs):
    """Whether `ours` takes each argument of `theirs` in its place: the first few by position, the rest by name."""
    ours, theirs = inspect.signature(ours), theirs.parameters
    kinds = {parameter.kind for parameter in theirs.values()}
    names = [name for name, p in theirs.items() if p.kind not in (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)]
    positional = sum(p.kind <= Parameter.POSITIONAL_OR_KEYWORD for p in theirs.values())
    bind = ours.bind_partial if kinds & {Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD} else ours.bind
    for count in range(positional + 1):
        try:
            bound = bind(*names[:count], **{name: name for name in names[count:]}).arguments
        except TypeError:
            continue
        if all(value == name for name, value in bound.items() if name in names):
            return True
    return False


def _package(cls):
    return cls.__module__.partition(".")[0]


def _is_ours(cls, engine):
    return _package(cls) == f"mla_{engine}"


def _declares(cls, name):
    return name in vars(cls) or name in inspect.get_annotations(cls)


def _function(member):
    member = getattr(member, "__func__", member)
    return member if inspect.isfunction(member) else None


def _bare(function):
    return f"({', '.join(inspect.signature(function).parameters)})"


@functools.cache
def _nodes(engine):
    return [node for module in modules(engine) for node in ast.walk(ast.parse(Path(module.__file__).read_text()))]


def _attributes(engine):
    """The attributes that the plugin reads, and those that it reads from `super()`."""
    read = [node for node in _nodes(engine) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load)]
    return {node.attr for node in read}, {node.attr for node in read if ast.unparse(node.value) == "super()"}


@functools.cache
def _sources(engine):
    return [file.read_text() for file in Path(importlib.import_module(engine).__file__).parent.rglob("*.py")]


def _mentions(engine, pattern, name):
    return [text for text in _sources(engine) if name in text and re.search(pattern, text)]


def _is_looked_up(engine, name):
    return bool(_mentions(engine, rf"[.\"']{name}\b", name))


def _namesakes(engine, name):
    """The signature of each of the engine's functions of that name. Some need a GPU to be imported, so all are read."""
    for text in _mentions(engine, rf"def {name}\(", name):
        for node in ast.walk(ast.parse(text)):
            if isinstance(node, ast.FunctionDef) and node.name == name:
                yield inspect.Signature(
                    [Parameter(argument.arg, Parameter.POSITIONAL_OR_KEYWORD) for argument in node.args.args]
                    + [Parameter(argument.arg, Parameter.KEYWORD_ONLY) for argument in node.args.kwonlyargs]
                    + [Parameter("_", Parameter.VAR_KEYWORD)] * bool(node.args.kwarg)
                )
