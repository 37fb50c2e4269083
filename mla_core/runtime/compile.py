"""Lets `torch.compile` take an op as one opaque call.

A custom op takes only tensors and numbers, and ours take caches and steps. So while torch traces, a call is taken
apart into its tensors, its numbers and a recipe; when the graph runs, the recipe puts it together and makes it, with
every check and choice of an eager call. An eager call goes straight through.
"""

import ast
import functools
import inspect
import pkgutil
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch.compiler import is_dynamo_compiling
from torch.utils import _pytree as pytree

Op = TypeVar("Op", bound=Callable[..., Any])
Leaves = dict[str, list[Any]]


def opaque(returns: Callable[..., Any] | None = None, *, writes: tuple[str, ...] = ()) -> Callable[[Op], Op]:
    """Makes an op one node of a compiled graph.

    `returns` makes empty results from the op's arguments, by name; `out` and `return_lse` are seen to here. `writes`
    names the other tensors that the op changes, be they arguments or attributes of one.
    """

    def decorate(op: Op) -> Op:
        name, signature = f"{op.__module__}:{op.__qualname__}", inspect.getfullargspec(inspect.unwrap(op))
        positional, takes_out = tuple(signature.args), "out" in signature.kwonlyargs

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
            recipe, leaves = _take_apart(arguments, ("out", *writes))
            torch.ops.mla_core.call(name, recipe, *leaves.values(), copies)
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
    """Runs the op `name` for a graph. `copies` receive the results that it allocates itself, which come last."""
    leaves: Leaves = {"reads": reads, "writes": writes, "ints": ints, "floats": floats}
    results = _resolve(name)(**_put_together(recipe, leaves))
    for copy, result in zip(reversed(copies), reversed(_as_list(results)), strict=False):
        copy.copy_(result)


def _take_apart(arguments: dict[str, Any], writes: tuple[str, ...]) -> tuple[str, Leaves]:
    """Sorts a call's leaves into the custom op's lists, and writes the recipe that puts them together again.

    The recipe is text, which torch can keep with a graph. It has no numbers, so that a new one compiles nothing.
    """
    leaves: Leaves = {"reads": [], "writes": [], "ints": [], "floats": [], "constants": []}
    kinds = []
    found, structure = pytree.tree_flatten_with_path(arguments)
    for path, leaf in found:
        if isinstance(leaf, torch.Tensor):
            name = getattr(path[-1], "name", None) or getattr(path[-1], "key", None)  # Of an attribute or an argument.
            kind = "writes" if name in writes else "reads"
        elif isinstance(leaf, (int, float)) and not isinstance(leaf, bool):
            kind = "ints" if isinstance(leaf, int) else "floats"
        else:
            kind, leaf = "constants", _spell(leaf)
        leaves[kind].append(leaf)
        kinds.append(kind)
    return repr((_outline(structure), kinds, leaves.pop("constants"))), leaves


def _put_together(recipe: str, leaves: Leaves) -> dict[str, Any]:
    structure, kinds, constants = _parse(recipe)
    lists = {kind: iter(values) for kind, values in (leaves | {"constants": constants}).items()}
    return pytree.tree_unflatten([next(lists[kind]) for kind in kinds], structure)


def _outline(structure: pytree.TreeSpec) -> tuple[Any, ...]:
    """A pytree's structure as literals. torch cannot trace its own `treespec_dumps`."""
    return _spell(structure.type), _spell(structure.context), [_outline(child) for child in structure.children()]


@functools.cache
def _parse(recipe: str) -> tuple[pytree.TreeSpec, list[str], list[Any]]:
    def structure(kind: Any, context: Any, children: list[Any]) -> pytree.TreeSpec:
        return pytree.TreeSpec(_unspell(*kind), _unspell(*context), [structure(*child) for child in children])

    outline, kinds, constants = ast.literal_eval(recipe)
    return structure(*outline), kinds, [_unspell(*constant) for constant in constants]


def _spell(value: Any) -> tuple[str, Any]:
    if isinstance(value, (torch.device, torch.dtype)):
        return "device" if isinstance(value, torch.device) else "name", str(value)
    if isinstance(value, type):
        return "name", f"{value.__module__}:{value.__qualname__}"
    # The one function in a pytree's structure is the "type" of every named tuple, whose name torch cannot trace.
    return ("name", "collections:namedtuple") if callable(value) else ("literal", value)


def _unspell(kind: str, text: Any) -> Any:
    return _resolve(text) if kind == "name" else torch.device(text) if kind == "device" else text


def _as_list(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


_resolve = functools.cache(pkgutil.resolve_name)
