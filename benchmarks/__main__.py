"""The command line of every benchmark: `python -m benchmarks NAME [parts] [options]`.

A benchmark is a module with a function `run`. Its arguments are the options that it takes, from
`OPTIONS`. If it can be run in parts, `PARTS` describes them, and `run` gets those that were named.
"""

import argparse
import importlib
import inspect
import os
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

BENCHMARKS = {
    "suite": "the optimizer's step beside Optax and PyTorch",
    "training": "whole train steps beside Optax",
    "swap": "the steps and compiles of common programs on `gradtx.optax` beside Optax",
    "finetune": "the memory, time and loss of the GPT-2 example beside Optax",
    "muon": "Muon's step beside Optax's",
    "checkpoints": "saving and loading a state",
    "precision": "the held-out loss under each precision option",
    "lean": "the held-out loss with a narrow accumulator and a narrow average",
    "spikes": "the held-out loss of each clip when some gradients are huge",
    "optimizers": "the steps and the time that matrix optimizers need to reach AdamW's loss",
    "memory": "the memory of real recipes beside Optax's, by the CPU's and the H100's compilers",
    "largest": "the largest model that each recipe fits in a GPU, by the H100's compiler",
    "peak": "the real peak memory and time of whole train steps beside Optax and PyTorch",
    "whole_step": "the memory of a whole train step, by three compilers, and its time",
    "offload": "the device's memory under `offload_state`, by the TPU's and the H100's compilers",
    "accelerators": "traffic, kernels and memory, by the TPU's and the H100's compilers",
    "sharing": "Muon's arithmetic and temporaries on several devices, by the CPU's compiler",
}


def at_least(least: int) -> Callable[[str], int]:
    def integer(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"must be at least {least}, but is {text}")
        return int(text)

    return integer


OPTIONS: dict[str, dict[str, Any]] = {
    "rounds": {"type": at_least(1), "help": "samples of each time"},
    "compiles": {"type": at_least(1), "help": "samples of each compile time"},
    "steps": {"type": at_least(20), "help": "of a training run"},
    "seeds": {"type": at_least(1), "help": "training runs for each setting"},
    "batch": {"type": at_least(1), "help": "windows of text in a step"},
    "window": {"type": at_least(1), "help": "micro-batches in a step"},
    "width": {"type": at_least(1), "help": "of the layers"},
    "limit": {"type": at_least(0), "help": "stop after training this many parts"},
    "time": {"action": "store_true", "help": "measure the seconds a step, too"},
    "fresh": {"action": "store_true", "help": "repeat finished runs too"},
    "report": {"action": "store_true", "help": "run nothing, and report what earlier runs left"},
    "tiny": {"action": "store_true", "help": "try it out at a toy size"},
    "hlo": {"action": "store_true", "help": "keep each program's HLO"},
    "model": {"help": "a GPT-2: its name on the hub, or a folder"},
    "out": {"type": Path, "help": "the folder for results"},
    "folder": {"type": Path, "help": "where to write, to choose the disk"},
}


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        epilog=_listed("benchmarks", BENCHMARKS),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("name", choices=BENCHMARKS, metavar="benchmark", nargs="?")
    parser.add_argument("rest", nargs=argparse.REMAINDER, help="`BENCHMARK --help` lists these")
    args = parser.parse_args(argv)
    if args.name is None:
        parser.error(f"name a benchmark.\n{parser.epilog}")
    # Only now, since some benchmarks have to set the environment before JAX is imported.
    benchmark = importlib.import_module(f"benchmarks.{args.name}")
    benchmark.run(**_arguments(benchmark, f"{parser.prog} {args.name}", args.rest))


def _arguments(benchmark: ModuleType, prog: str, argv: list[str]) -> dict[str, Any]:
    known = getattr(benchmark, "PARTS", {})
    parser = argparse.ArgumentParser(
        prog=prog,
        description=benchmark.__doc__,
        epilog=_listed("parts", known) if known else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for name, parameter in inspect.signature(benchmark.run).parameters.items():
        if name == "parts":
            parser.add_argument(name, nargs="*", help="run only these")
        else:
            parser.add_argument(f"--{name}", default=parameter.default, **OPTIONS[name])
    arguments = vars(parser.parse_intermixed_args(argv))
    for name in arguments.get("parts", ()):
        if name not in known:
            parser.error(f"there is no part {name!r}.\n{parser.epilog}")
    return arguments


def _listed(title: str, descriptions: dict[str, str]) -> str:
    width = max(map(len, descriptions))
    lines = [f"  {name:{width}}  {text}".rstrip() for name, text in descriptions.items()]
    return "\n".join([f"{title}:", *lines])


if __name__ == "__main__":
    os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # Compile times are from scratch.
    main()
