"""Turns the text of an option into its value."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any


def one(parse: Callable[[str], Any]) -> Callable[[str], Any]:
    """Keeps the message of a ValueError, which argparse would replace with its own."""

    def parse_one(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(error) from error

    return parse_one


def each(parse: Callable[[str], Any]) -> type[argparse.Action]:
    """A list, whether its items are parted by commas or spaces or come with repeats of the option."""

    class Each(argparse.Action):
        def __call__(self, parser: Any, args: argparse.Namespace, values: Any, option: str | None = None) -> None:
            texts = [text for value in values for text in value.split(",") if text.strip()] or values
            try:
                items = [*(getattr(args, self.dest) or ()), *map(parse, texts)]
            except ValueError as error:
                raise argparse.ArgumentError(self, str(error)) from error
            setattr(args, self.dest, list(dict.fromkeys(items)))

    return Each


def user_path(text: str) -> Path:
    return Path(text).expanduser()


def new_file(text: str) -> Path:
    path = user_path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"{text} must be a file in a folder that exists")
    return path
