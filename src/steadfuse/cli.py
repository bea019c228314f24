"""The `steadfuse` command."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

import torch
from rich.console import Console

from steadfuse import doctor
from steadfuse.bench import run as bench
from steadfuse.demo import text, training
from steadfuse.integrations.apex import search_path
from steadfuse.ops.quant.recipes import NAMED
from steadfuse.runtime.environment import version_of


def _positive(argument: str) -> int:
    if not argument.isdecimal() or int(argument) < 1:
        raise argparse.ArgumentTypeError(f"must be a whole number from 1, got {argument!r}")
    return int(argument)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="steadfuse", description="Fused transformer-training ops")
    parser.add_argument("--version", action="version", version=version_of("steadfuse"))
    commands = parser.add_subparsers(dest="command", required=True)

    demo = commands.add_parser("demo", help="train a small GPT beside its plain PyTorch twin")
    demo.add_argument(
        "text_file",
        nargs="?",
        type=Path,
        metavar="TEXT_FILE",
        help=f"in any encoding, up to {text.MAX_MIB} MiB (default: Python's language reference)",
    )
    demo.add_argument("--steps", type=_positive, default=200, help="default: %(default)s")
    demo.add_argument(
        "--recipe",
        action="append",
        default=[],
        choices=[*NAMED, "all"],
        help="train with FP8 linear layers, beside the same model without; repeatable",
    )

    commands.add_parser("doctor", help="show versions, the GPU and the executor, and test one op")

    commands.add_parser(
        "run",
        help="run Python with apex's module names provided by steadfuse",
        usage="%(prog)s (SCRIPT | -m MODULE) [ARGUMENT ...]",
        description="Takes the arguments of `python`. Child processes get the names too.",
    ).add_argument("SCRIPT", help="followed by its own arguments")

    timing = commands.add_parser("bench", help="time the ops beside the peers that are installed")
    timing.add_argument(
        "family",
        nargs="?",
        choices=list(bench.FAMILIES),
        metavar="FAMILY",
        help="one of %(choices)s (default: all)",
    )
    timing.add_argument("--only", default="", metavar="TEXT", help="cases whose name has TEXT")
    timing.add_argument(
        "--skip",
        action="append",
        default=[],
        choices=bench.PEERS,
        help="leave out a peer; repeatable",
    )
    timing.add_argument(
        "--out",
        type=Path,
        default=Path("bench-results"),
        metavar="FOLDER",
        help="for the JSON and the plot (default: %(default)s)",
    )
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    if len(argv) > 1 and argv[0] == "run" and argv[1] not in ("-h", "--help"):
        search_path.run(argv[1:])  # The rest is Python's to parse.
    args = _parser().parse_args(argv)
    console = Console(highlight=False, markup=False)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        if args.command == "doctor":
            return 0 if doctor.report(device, console) else 1
        if args.command == "bench":
            families = [args.family] if args.family else list(bench.FAMILIES)
            return 0 if bench.run(families, args.only, args.skip, args.out, device, console) else 1
        recipes = [name for name in NAMED if {name, "all"} & set(args.recipe)]
        training.compare(text.load(args.text_file), args.steps, device, console, recipes)
        return 0
    except (OSError, ValueError) as error:
        print(f"steadfuse {args.command}: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
