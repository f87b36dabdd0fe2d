"""What the readers of users' files share."""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# Control characters, bytes that were not UTF-8, and marks that reorder the text after them.
_UNSAFE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """Something that the user gave cannot be used. The message says what, and why."""


@contextmanager
def train_extra() -> Iterator[None]:
    """Goes around the import of optional packages."""
    try:
        yield
    except ModuleNotFoundError as error:
        message = f"{error}. Install the train extra: pip install 'pykernels[train]'"
        raise ModuleNotFoundError(message, name=error.name) from error


@contextmanager
def json_file(path: Path) -> Iterator[dict[str, Any]]:
    """The object in the file. What goes wrong in making sense of it is blamed on the file."""
    try:
        contents = json.loads(path.read_bytes())
        if not isinstance(contents, dict):
            raise InputError("it does not hold a JSON object")
        yield contents
    except KeyError as error:
        raise InputError(f"cannot use {path}: it has no {error}") from error
    except (json.JSONDecodeError, UnicodeError) as error:
        raise InputError(f"cannot use {path}: it is not valid JSON: {error}") from error
    except (ArithmeticError, AttributeError, TypeError, ValueError) as error:
        raise InputError(f"cannot use {path}: {error}") from error


def some(items: Sequence[object], most: int = 3, separator: str = ", ") -> str:
    """The first few, and how many more there are."""
    rest = [f"and {len(items) - most} more"] if len(items) > most else []
    return separator.join([*map(str, items[:most]), *rest])


def printable(text: object) -> str:
    """One line that a terminal shows and does not act on."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], str(text))
