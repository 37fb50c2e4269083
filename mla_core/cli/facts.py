"""Prints named facts, one to a line."""

from collections.abc import Iterable

from mla_core.runtime import devices


def hardware(device: devices.Device) -> str:
    shared = f"{device.shared_bytes // 1024} KB shared memory"
    return f"{device.name} ({device.arch}, {device.processors} processors, {shared})"


def print_facts(facts: Iterable[tuple[str, str | None]]) -> None:
    for name, fact in facts:
        if fact:
            print(f"{name:<12} {fact}")
