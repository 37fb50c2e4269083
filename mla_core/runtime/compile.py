"""Lets `torch.compile` take an op as one opaque call.

A custom op takes only tensors and numbers, and ours take caches and steps. So while torch traces, a call is taken
apart into its tensors, its numbers and a recipe; when the graph runs, the recipe puts it together and makes it, with
every check and choice of an eager call. An eager call goes straight through.
"""

import ast
import functools
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling

Op = TypeVar("Op", bound=Callable[..., Any])
Leaves = dict[str, list[Any]]


def opaque(returns: Callable[..., Any] | None = None, *, writes: tuple[str, ...] = ()) -> Callable[[Op], Op]:
    """`returns` makes empty results from the op's arguments, by name; `out` and `return_lse` are seen to here.

    `writes` names the other tensors that the op changes, be they arguments or attributes of one.
    """

    def decorate(op: Op) -> Op:
        code, name = op.__code__, _name(op)
        positional, takes_out = code.co_varnames[: code.co_argcount], "out" in (op.__kwdefaults__ or ())

        def call(*args: Any, **kwargs: Any) -> Any:
            if not is_dynamo_compiling():
                return op(*args, **kwargs)
            arguments = dict(zip(positional[: len(args)], args, strict=True), **kwargs)
            results = copies = _as_list(returns(**arguments) if returns else None)
            if takes_out:
                out = arguments["out"] = results[0] if arguments.get("out") is None else arguments["out"]
                lse = [out.new_empty(out.shape[:2], dtype=torch.float32)] if arguments.get("return_lse") else []
                copies = results[1:] + lse
                results = [out, *copies]
            copies = [result for result in copies if isinstance(result, torch.Tensor)]
            leaves: Leaves = {"reads": [], "writes": [], "ints": [], "floats": []}
            recipe = _take_apart_each(arguments, ("out", *writes), leaves)
            torch.ops.mla_core.call(name, repr(recipe), *leaves.values(), copies)
            return results[0] if len(results) == 1 else tuple(results)

        call.__code__ = call.__code__.replace(co_name=op.__name__)  # torch limits the compilations of a code object.
        return cast(Op, functools.wraps(op)(call))

    return decorate


@torch.library.custom_op("mla_core::call", mutates_args=("writes", "copies"))
def _call(
    name: str,
    recipe: str,
    reads: list[torch.Tensor],
    writes: list[torch.Tensor],
    ints: list[int],
    floats: list[float],
    copies: list[torch.Tensor],
) -> None:
    """`copies` receive the results that the op allocates itself, which come last."""
    leaves: Leaves = {"reads": reads, "writes": writes, "ints": ints, "floats": floats}
    results = _resolve(name)(**{key: _put_together(part, leaves) for key, part in _parse(recipe)})
    for copy, result in zip(reversed(copies), reversed(_as_list(results)), strict=False):
        copy.copy_(result)


def _take_apart(name: str, value: Any, writes: tuple[str, ...], leaves: Leaves) -> tuple[str, Any]:
    """Numbers stay out of the recipe, so that one which varies does not make torch compile again."""
    if value is None or isinstance(value, (bool, str)):
        return "constant", value
    if isinstance(value, (torch.Tensor, int, float)):
        if isinstance(value, torch.Tensor):
            kind = "writes" if name in writes else "reads"
        else:
            kind = "ints" if isinstance(value, int) else "floats"
        leaves[kind].append(value)
        return kind, len(leaves[kind]) - 1
    if isinstance(value, (torch.dtype, torch.device)):
        return "dtype" if isinstance(value, torch.dtype) else "device", str(value)
    if isinstance(value, (tuple, list)):
        kind = _name(type(value)) if hasattr(value, "_fields") else "tuple"
        return "tuple", (kind, tuple(_take_apart(name, item, writes, leaves) for item in value))
    # A dataclass is its fields. Another class lists the attributes that make a working copy, in order.
    names = value._state if hasattr(value, "_state") else value.__match_args__
    return "object", (_name(type(value)), _take_apart_each({key: getattr(value, key) for key in names}, writes, leaves))


def _take_apart_each(values: dict[str, Any], writes: tuple[str, ...], leaves: Leaves) -> tuple[Any, ...]:
    return tuple((name, _take_apart(name, value, writes, leaves)) for name, value in values.items())


def _put_together(recipe: tuple[str, Any], leaves: Leaves) -> Any:
    match recipe:
        case "constant", value:
            return value
        case "dtype", name:
            return _resolve(name)
        case "device", name:
            return torch.device(name)
        case "tuple", (kind, parts):
            items = [_put_together(part, leaves) for part in parts]
            return tuple(items) if kind == "tuple" else _resolve(kind)(*items)
        case "object", (kind, parts):
            value = object.__new__(_resolve(kind))
            for name, part in parts:
                object.__setattr__(value, name, _put_together(part, leaves))
            return value
    return leaves[recipe[0]][recipe[1]]


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _name(named: Any) -> str:
    return f"{named.__module__}:{named.__qualname__}"


_resolve = functools.cache(pkgutil.resolve_name)
_parse = functools.cache(ast.literal_eval)
