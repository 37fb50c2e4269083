"""Takes an op's arguments apart into a signature, which decides what the op does, and the inputs that it does it to.

The inputs are the tensors' addresses and the scales. The signature is everything else: each tensor's dtype, shape,
strides, device and alignment, and every integer, flag and name. Nobody lists what matters, so nothing can be left out.
"""

from collections.abc import Iterable
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from mla_core.runtime.checks import LEAST_SCALE, MOST_SCALE

ALIGNMENT = 16  # All that Triton and the ops ask of an address.

_as_text = lru_cache(maxsize=1024)(repr)


class Parts(NamedTuple):
    """A `Composite`, taken apart."""

    signature: str  # One string is quick to look up.
    inputs: list[Any]
    values: list[Any]
    tensors: list[Tensor]  # Among the inputs.
    addresses: list[int]  # Where those were.


class Composite:
    """An argument of an op that is an object, such as a cache or a step. To torch it is a pytree node.

    A dataclass is its fields. Another class names in `_fields` the attributes that make a working copy of it, and
    drops `_parts` whenever it replaces one. It is taken apart once, and again only if one of its tensors has moved.
    """

    _watched: ClassVar[bool] = False  # Whether every call must also see a tensor that was reshaped where it lies.

    def __init_subclass__(cls) -> None:
        pytree.register_pytree_node(cls, _flatten, partial(_unflatten, cls), flatten_with_keys_fn=_flatten_with_keys)

    @cached_property
    def _parts(self) -> Parts:
        signature: list[Any] = [type(self)]
        inputs: list[Any] = []
        values: list[Any] = []
        take_apart(_flatten(self)[0], signature, inputs, values)
        tensors = [item for item in inputs if not isinstance(item, float)]
        return Parts(_as_text(tuple(signature)), inputs, values, tensors, list(map(Tensor.data_ptr, tensors)))


def take_apart(arguments: Iterable[Any], signature: list[Any], inputs: list[Any], values: list[Any]) -> None:
    """Adds `arguments` to a signature and its inputs. `values` gets each input as kernels take it: address or scale.

    Every call of an op runs this loop, so the common cases come first. Raises `TypeError` for a kind that no op takes.
    """
    for argument in arguments:
        kind = type(argument)
        if argument is None:
            signature.append(None)
        elif kind is Tensor or issubclass(kind, Tensor):
            address = argument.data_ptr()
            signature += argument.dtype, argument.shape, argument.stride(), argument.device, address % ALIGNMENT
            inputs.append(argument)
            values.append(address)
        elif isinstance(argument, Composite):
            parts = argument._parts
            if list(map(Tensor.data_ptr, parts.tensors)) != parts.addresses:
                vars(argument).pop("_parts", None)
                parts = argument._parts
            signature.append(parts.signature)
            if argument._watched:
                take_apart(parts.inputs, signature, inputs, values)
            else:
                inputs += parts.inputs
                values += parts.values
        elif isinstance(argument, float):
            signature += kind, LEAST_SCALE <= argument <= MOST_SCALE or argument  # No bad scale matches a good one.
            inputs.append(argument)
            values.append(argument)
        elif isinstance(argument, (int, str, torch.dtype, torch.device)):
            signature += kind, argument  # The kind tells True from 1.
        elif isinstance(argument, (tuple, list)):
            signature += kind, len(argument)
            take_apart(argument, signature, inputs, values)
        else:
            raise TypeError(f"no op takes a {kind.__name__}")


def _flatten(composite: Any) -> tuple[list[Any], tuple[str, ...]]:
    names = composite._fields if hasattr(composite, "_fields") else composite.__match_args__
    return [getattr(composite, name) for name in names], names


def _flatten_with_keys(composite: Any) -> tuple[list[tuple[Any, Any]], tuple[str, ...]]:
    fields, names = _flatten(composite)
    return [(pytree.GetAttrKey(name), field) for name, field in zip(names, fields, strict=True)], names


def _unflatten(kind: type, fields: Iterable[Any], names: tuple[str, ...]) -> Any:
    composite: Any = object.__new__(kind)
    vars(composite).update(zip(names, fields, strict=True), _fields=names)
    return composite
