"""Files that a command writes: checked before the work begins, and written once all are ready."""

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from itertools import count

from kvplan._errors import InputError
from kvplan._files import write_atomically
from kvplan.cli.command import Given
from kvplan.cli.console import tell

Renderers = Mapping[str, Callable[[], str | bytes]]  # by suffix
_INPUTS = ("scenario", "scenario_argument", "runs", "launch", "trace", "model", "profile", "plan", "evidence")


def suffix(path: str) -> str:
    extension = os.path.splitext(path)[1].lower().lstrip(".")
    return "html" if extension == "htm" else extension


def output_files(given: Given, suffixes: Collection[str], also_read: Sequence[str | None] = ()) -> list[str]:
    """The files named with -o. A mistake in one is better found now than after a long search."""
    paths = list(dict.fromkeys(given.get("out", ())))
    inputs = [*input_files(given), *filter(None, also_read)]
    for path in paths:
        if suffix(path) not in suffixes:
            known = ", ".join(f".{known}" for known in suffixes)
            raise InputError(
                f"Cannot tell what to write to {path!r}. Here -o takes a file that ends in {known}."
            )
        check_writable(path, inputs)
    return paths


def check_writable(path: str, inputs: Iterable[str] = ()) -> None:
    target = os.path.expanduser(path)
    folder = os.path.dirname(target) or "."
    if not os.path.isdir(folder):
        raise InputError(f"Cannot write {path!r}: its folder does not exist.")
    if os.path.isdir(target):
        raise InputError(f"Cannot write {path!r}: it is a folder.")
    if not os.access(target if os.path.exists(target) else folder, os.W_OK):
        raise InputError(f"Cannot write {path!r}: permission denied.")
    if any(_same_file(target, os.path.expanduser(source)) for source in inputs):
        raise InputError(
            f"{path!r} is an input of this command, and would be overwritten. Choose another name."
        )


def input_files(given: Given) -> Iterator[str]:
    for name in _INPUTS:
        value = given.get(name, ())
        yield from [value] if isinstance(value, str) else value


def _same_file(first: str, second: str) -> bool:
    try:
        return os.path.samefile(first, second)
    except (OSError, ValueError):  # one does not exist, or is a launch command and no path
        return False


def write_files(paths: Sequence[str], renderers: Renderers) -> None:
    contents = {kind: renderers[kind]() for kind in dict.fromkeys(map(suffix, paths))}
    for path in paths:
        write_atomically(path, contents[suffix(path)])


def announce(paths: Sequence[str]) -> None:
    if paths:
        tell(f"Wrote {', '.join(paths)}")


def unused_name(path: str) -> str:
    """`path`, or else path-2, path-3 and so on: a file that the user did not name never replaces one."""
    stem, extension = os.path.splitext(path)
    names = (f"{stem}-{number}{extension}" if number > 1 else path for number in count(1))
    return next(name for name in names if not os.path.lexists(name))
