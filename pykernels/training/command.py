"""The subcommands and their options."""

import argparse
import dataclasses
import io
import json
import os
import sys
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from .. import training
from ..models.inputs import InputError, printable
from .options import Options, flag

_INTERRUPTED = 130  # what a shell reports after Ctrl-C


def add_parsers(commands: Any) -> None:
    """Each parser sets `run` to a function of the parsed arguments."""
    about = "train an image classifier on a folder of photos"
    parser = commands.add_parser("train", help=about, description=about)
    parser.set_defaults(run=partial(_reporting, parser, _train))
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="a folder per class, or train/ and val/ of them")
    add("--out", required=True, metavar="RUN", help="the folder for the weights and charts")
    add("--resume", action="store_true", help="continue RUN with its own options")
    add("--overwrite", action="store_true", help="replace an earlier run in RUN")
    for field in dataclasses.fields(Options):
        settings = {key: value for key, value in field.metadata.items() if key != "within"}
        if field.default is not None:
            settings["help"] += f" (default: {field.default})"
        # A resumed run must tell an option that was given from one that was not.
        add(flag(field.name), default=argparse.SUPPRESS, **settings)

    about = "classify images with a trained run"
    parser = commands.add_parser("predict", help=about, description=about)
    parser.set_defaults(run=partial(_reporting, parser, _predict))
    add = parser.add_argument
    add("folder", metavar="RUN", help="the --out of pykernels train")
    add("images", nargs="+", metavar="IMAGE", help="an image, or a folder of them")
    add("--json", action="store_true", help="print a list of {path, label, probability}")
    add("--device", default="auto", help="such as cpu, cuda or cuda:1 (default: auto)")


def _train(arguments: argparse.Namespace) -> None:
    if arguments.data is None and not arguments.resume:
        raise InputError("give DATA, the folder of photos")
    training.train(**{key: value for key, value in vars(arguments).items() if key != "run"})


def _predict(arguments: argparse.Namespace) -> None:
    predictions = training.Classifier(arguments.folder, arguments.device).predict(arguments.images)
    if arguments.json:
        print(json.dumps(predictions, indent=2))
        return
    for entry in predictions:
        print(printable(entry["path"]), printable(entry["label"]), sep="\t", end="\t")
        print(f"{entry['probability']:.1%}")


def _reporting(
    parser: argparse.ArgumentParser,
    command: Callable[[argparse.Namespace], None],
    arguments: argparse.Namespace,
) -> None:
    """Runs a command, with a message in place of a traceback for what the user can mend."""

    def report(kind: str, message: object, *where: object) -> None:
        lines = "\n".join(map(printable, str(message).split("\n")))
        print(f"{parser.prog}: {kind}: {lines}", file=sys.stderr)

    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a log may be ASCII, and a name not
    with warnings.catch_warnings():
        warnings.showwarning = partial(report, "warning")
        # Pillow remarks on odd metadata, and on sizes that we refuse, without naming the file.
        warnings.filterwarnings("ignore", module="PIL")
        try:
            command(arguments)
            sys.stdout.flush()
            return
        except BrokenPipeError:  # as in `| head`; Python would flush again as it exits
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (InputError, ModuleNotFoundError, OSError) as error:
            report("error", error)
        except torch.OutOfMemoryError:
            report("error", "the device ran out of memory; lower --batch-size or --image-size")
        except KeyboardInterrupt:
            report("stopped", "--resume continues" if command is _train else "interrupted")
            sys.exit(_INTERRUPTED)
    sys.exit(1)
