"""Binds an op's launches once, so that a model's later layers only fill in their pointers.

An op is plain code: it checks its arguments, chooses kernels, and calls `allocate` and `launch`. The first call with a
signature (see `composite`) runs that code and records it. A later call with the same signature would pass the same
checks and make the same choices, so it replays the record with its own addresses and scales.

Signatures hold no address, so all the layers of a step share one binding, and a binding keeps no tensor alive.
"""

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, cast

import torch
from triton import knobs

from mla_core import settings
from mla_core.runtime import devices, direct
from mla_core.runtime.composite import take_apart
from mla_core.runtime.launch import UNSCALED, Recording, on_device, recording, warn

Op = TypeVar("Op", bound=Callable[..., Any])

MAX_BINDINGS = 1024  # For each op. Then all are dropped: each costs one slow call to make again, and no compilation.

_tables: list[dict[tuple[Any, ...], "Binding"]] = []


def forget() -> None:
    """Drops every binding, as a test must after it has changed a table that ops choose from."""
    for bindings in _tables:
        bindings.clear()


def bound(op: Op) -> Op:
    """Makes repeated calls of `op` cheap.

    A replay runs none of `op`'s Python. So a call that launches must change nothing by other means, get new tensors
    only from `allocate`, and return only tensors. A call that launches nothing, as a reference does, is never replayed.
    """
    bindings: dict[tuple[Any, ...], Binding] = {}
    _tables.append(bindings)

    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        if recording.get() is not None or direct.is_profiled():
            return op(*args, **kwargs)
        # What an op can see besides its arguments. Tests and benchmarks replace `describe` to play another GPU.
        signature = [settings._snapshot(), knobs.runtime.debug, devices.describe, tuple(kwargs)]
        inputs: list[Any] = [None]
        values: list[Any] = [0]
        try:
            take_apart((*args, *kwargs.values()), signature, inputs, values)
        except (TypeError, RuntimeError):
            signature = []  # The op's own checks will say what is wrong.
        binding = bindings.get(key := tuple(signature))
        if binding is not None and (not binding.ties or binding.fits(values)):
            return binding.replay(inputs, values, binding.allocators)
        if not signature or settings.check_values():
            return op(*args, **kwargs)

        token = recording.set(record := Recording([], [], []))
        try:
            result = op(*args, **kwargs)
        finally:
            recording.reset(token)
        if not record.launches:
            for message in record.warnings:
                warn(message)
            return result
        inputs += record.allocations
        values += [tensor.data_ptr() for tensor in record.allocations]
        if len(bindings) >= MAX_BINDINGS:
            bindings.clear()
        with on_device(record.launches[0].device):  # Triton loads a kernel onto whichever is current.
            binding = bindings[key] = Binding(record, result, inputs, values)
        return binding.replay(inputs, values, allocators=())

    return cast(Op, call)


class Binding:
    """A recorded call, with each argument of each launch traced to a place in one list of values.

    The list is a null pointer, the inputs and the new tensors; then the stream, and what is constant or derived from
    an earlier place.
    """

    def __init__(self, record: Recording, result: Any, inputs: list[Any], values: list[Any]) -> None:
        tracer = _Tracer(inputs, values)
        self.allocators = list(map(direct.allocator, record.allocations))
        self._warnings, self._index, self._stream = record.warnings, record.launches[0].device.index, tracer.stream
        self._current_stream = direct.stream_getter()
        self._launches = []
        for launch in record.launches:
            launcher, arguments = direct.flatten(launch)
            self._launches.append((launcher, operator.itemgetter(*tracer.places(arguments))))
        results = result if isinstance(result, tuple) else (result,)
        self._result = operator.itemgetter(*map(tracer.owner, results))
        self._constants, self._derived, self.ties = tracer.constants, tracer.derived, tracer.ties

    def fits(self, values: list[Any]) -> bool:
        """Whether inputs that were one object, or overlapped, when it was recorded still lie as they did."""
        return all(values[first] - values[second] == distance for first, second, distance in self.ties)

    def replay(self, inputs: list[Any], values: list[Any], allocators: Iterable[Callable[[], torch.Tensor]]) -> Any:
        """Launches the kernels on these inputs. The recorded call has its new tensors already, and no `allocators`."""
        index = self._index
        if index is not None and index != direct.current_device():
            with torch.cuda.device(index):
                return self.replay(inputs, values, allocators)
        for message in self._warnings:
            warn(message)
        for allocate in allocators:
            inputs.append(tensor := allocate())
            values.append(tensor.data_ptr())
        values += self._constants
        values[self._stream] = self._current_stream(index)
        for place, derive, source in self._derived:
            values[place] = derive(values[source])
        for launcher, arguments in self._launches:
            launcher(*arguments(values))
        return self._result(inputs)


class _Tracer:
    """Finds where in a call's inputs each argument of its launches came from."""

    def __init__(self, inputs: list[Any], values: list[Any]) -> None:
        self.stream = len(inputs)
        self.constants: list[Any] = [None]
        self.derived: list[tuple[int, Callable[[Any], Any], int | slice]] = []  # A place, how to fill it, from what.
        self.ties: set[tuple[int, int, float]] = set()  # Two places, and the difference of their values.
        self._inputs, self._values = inputs, values
        self._owners: dict[int, list[int]] = {}
        for place, item in enumerate(inputs):
            self._owners.setdefault(id(item), []).append(place)

    def places(self, arguments: list[Any]) -> list[int]:
        places, first = [], self.stream
        for argument in arguments:
            if type(argument) is int:  # Most are, and a new batch size waits for this loop.
                places.append(first + len(self.constants))
                self.constants.append(argument)
            else:
                places.append(self._place(argument))
        return places

    def owner(self, item: Any) -> int:
        """The place of this very object."""
        return self._tie(self._owners[id(item)])

    def _place(self, argument: Any) -> int:
        if issubclass(type(argument), torch.Tensor):
            return self._address(argument)
        if isinstance(argument, float) and argument is not UNSCALED:
            return self._scale(argument)
        if isinstance(argument, direct.TensorMap):
            return self._derive(argument.encode, self._address(argument.base))
        if isinstance(argument, direct.Packed):
            return self._derive(operator.itemgetter(*self.places(argument)), slice(None))
        return self.stream if argument is direct.STREAM else self._constant(argument)

    def _constant(self, value: Any) -> int:
        self.constants.append(value)
        return self.stream + len(self.constants) - 1

    def _scale(self, scale: float) -> int:
        if id(scale) in self._owners:
            return self.owner(scale)
        # The op computed it, and so the binding holds only for the scales that it was given.
        self._tie([place for place, item in enumerate(self._inputs) if isinstance(item, float)] + [0])
        return self._constant(scale)

    def _address(self, tensor: torch.Tensor) -> int:
        if id(tensor) in self._owners:
            return self.owner(tensor)
        if not tensor.numel():
            return 0
        address = tensor.data_ptr()
        holders = [place for place, extent in self._extents if address in extent]
        if not holders:
            raise RuntimeError("a kernel was given a tensor that is neither the op's argument nor from `allocate`")
        place = self._tie(holders)
        offset = address - self._values[place]
        return self._derive(offset.__add__, place) if offset else place

    @functools.cached_property
    def _extents(self) -> list[tuple[int, range]]:
        """The addresses from each tensor's first element to its last."""
        extents = []
        for place, (item, start) in enumerate(zip(self._inputs, self._values, strict=True)):
            if isinstance(item, torch.Tensor) and item.numel():
                last = sum(map(operator.mul, item.shape, strides := item.stride())) - sum(strides)
                extents.append((place, range(start, start + (last + 1) * item.itemsize)))
        return extents

    def _tie(self, places: list[int]) -> int:
        """Picks one of several places that could be a value's source. It holds while the others move with it."""
        last = places[-1]
        for other in places[:-1]:
            self.ties.add((other, last, self._values[other] - self._values[last]))
        return last

    def _derive(self, derive: Callable[[Any], Any], source: int | slice) -> int:
        self.derived.append((place := self._constant(None), derive, source))
        return place
