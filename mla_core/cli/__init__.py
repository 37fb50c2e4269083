"""The `mla-core` command. Each subcommand's module adds its own options."""

import argparse
import sys
from collections.abc import Sequence

import torch

import mla_core as mla
from mla_core.bench import runner
from mla_core.cli import bench, check, info


def main(arguments: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(arguments)
    try:
        args.command(args)
    except (ValueError, TypeError, OSError, runner.WrongResult, torch.OutOfMemoryError) as error:
        print(f"mla-core: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("mla-core", description="Multi-head Latent Attention kernels in Triton.")
    parser.add_argument("--version", action="version", version=f"mla-core {mla.__version__}")
    commands = parser.add_subparsers(required=True, metavar="{info,check,bench,report}")
    for add in (info.add_info, check.add_check, bench.add_bench, bench.add_report):
        add(commands)
    return parser
