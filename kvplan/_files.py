"""Reading text files however they were saved, and writing files without ever leaving half of one."""

import codecs
import io
import os
import re
import stat
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import accumulate, chain
from typing import BinaryIO, Final

from kvplan._errors import InputError
from kvplan._units import KIB, MIB, format_bytes

AnyPath = str | os.PathLike[str]

_CHUNK_BYTES: Final = 256 * KIB
_STREAMS: Final = ("/dev/std", "/dev/fd/", "/proc/self/fd/")
_PICKLE: Final = re.compile(rb"\x80[\x02-\x05]|\([dl](p\d+\n|q\x00)|[}\]]q\x00")
_NOT_TEXT: Final = (
    (b"PK\x03\x04", "a zip archive or a spreadsheet: unpack it, or save it as CSV"),
    (b"\xd0\xcf\x11\xe0", "an Office document: save it as CSV"),
    (b"PAR1", "a Parquet file: export it as CSV or JSONL"),
    (b"\x28\xb5\x2f\xfd", "compressed with zstd: unpack it, or use gzip"),
    (b"\xfd7zXZ", "compressed with xz: unpack it, or use gzip"),
    (b"BZh9", "compressed with bzip2: unpack it, or use gzip"),
)
_BYTE_ORDER_MARKS: Final = (
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def file_name(path: AnyPath) -> str:
    """What messages call the file."""
    return "standard input" if path == "-" else os.fspath(path)


def read_text(path: AnyPath, max_bytes: int) -> str:
    """The whole text, with "\\n" line ends. "-" is standard input; `max_bytes` counts after gunzipping."""
    return "".join(_text_chunks(path, max_bytes))


def read_lines(path: AnyPath, max_bytes: int, max_line_chars: int = 64 * MIB) -> Iterator[str]:
    """The lines of `read_text`, without their ends, holding little of the file at once."""
    return chain.from_iterable(_line_batches(path, max_bytes, max_line_chars))


def has_more_lines(path: AnyPath, max_bytes: int, max_lines: int) -> bool:
    """Counts far faster than lines can be parsed. False for a pipe, which can be read only once."""
    name = os.path.expanduser(path)
    if path == "-" or name.startswith(_STREAMS) or not os.path.isfile(name):
        return False
    counts = accumulate(chunk.count("\n") for chunk in _text_chunks(path, max_bytes))
    return any(count > max_lines for count in counts)


def _line_batches(path: AnyPath, max_bytes: int, max_line_chars: int) -> Iterator[list[str]]:
    unfinished: list[str] = []
    lines_done = 0
    for chunk in _text_chunks(path, max_bytes):
        *lines, rest = chunk.split("\n")
        if sum(map(len, unfinished)) + len(lines[0] if lines else rest) > max_line_chars:
            raise InputError(
                f"{file_name(path)}, line {lines_done + 1}: longer than the limit of "
                f"{max_line_chars:,} characters. Write one record a line."
            )
        if lines:
            lines[0] = "".join(unfinished) + lines[0]
            unfinished = []
            lines_done += len(lines)
            yield lines
        unfinished.append(rest)
    if any(unfinished):
        yield ["".join(unfinished)]


def _text_chunks(path: AnyPath, max_bytes: int) -> Iterator[str]:
    name = file_name(path)
    chunks = _byte_chunks(path, max_bytes)
    first = next(chunks, b"")
    _refuse_binary(name, first)
    encoding = _encoding(first)
    errors = "kvplan-windows" if encoding.startswith("utf-8") else "strict"
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(errors), translate=True)
    for chunk in chain([first], chunks, [b""]):
        try:
            text = decoder.decode(chunk, final=not chunk)
        except UnicodeError:
            raise InputError(f"{name} is not valid {encoding.upper()} text. Save it as UTF-8.") from None
        if "\0" in text:
            raise InputError(f"{name} holds binary data, where text is needed.")
        yield text


def _byte_chunks(path: AnyPath, max_bytes: int) -> Iterator[bytes]:
    name = file_name(path)
    too_large = InputError(f"{name} is larger than the limit of {format_bytes(max_bytes)}.")
    with _reading(name), ExitStack() as stack:
        if path == "-":
            stream = _standard_input()
        else:
            stream = stack.enter_context(open(os.path.expanduser(path), "rb"))
            if os.fstat(stream.fileno()).st_size > max_bytes:
                raise too_large
        first = stream.read(_CHUNK_BYTES)
        chunks: Iterator[bytes] = chain([first], iter(lambda: stream.read(_CHUNK_BYTES), b""))
        size = 0
        for chunk in _gunzip(name, chunks) if first.startswith(b"\x1f\x8b") else chunks:
            size += len(chunk)
            if size > max_bytes:
                raise too_large
            if chunk:
                yield chunk


def _standard_input() -> BinaryIO:
    if sys.stdin is None or sys.stdin.isatty():
        raise InputError("'-' means standard input, but nothing is piped in. Pipe a file, or name one.")
    return sys.stdin.buffer if hasattr(sys.stdin, "buffer") else io.BytesIO(sys.stdin.read().encode())


def _gunzip(name: str, chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Inflates a piece at a time, so that the size limit bites before memory does."""
    inflater = zlib.decompressobj(wbits=31)
    try:
        for packed in chunks:
            while packed:
                if inflater.eof:  # `cat a.gz b.gz` is a gzip file too, and so is one padded with zeros
                    if not (packed := packed.lstrip(b"\0")):
                        break
                    inflater = zlib.decompressobj(wbits=31)
                yield inflater.decompress(packed, _CHUNK_BYTES)
                packed = inflater.unused_data if inflater.eof else inflater.unconsumed_tail
    except zlib.error as error:
        raise InputError(f"{name} is a damaged gzip file ({error}).") from None
    if not inflater.eof:
        raise InputError(f"{name} is a gzip file that ends early. Copy it again.")


@contextmanager
def _reading(name: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"There is no file {name!r}.") from None
    except IsADirectoryError:
        raise InputError(f"{name!r} is a folder. Name a file in it.") from None
    except InputError:
        raise
    except (OSError, ValueError) as error:  # ValueError: a NUL in the name
        raise InputError(f"Cannot read {name[:200]!r}: {_reason(error)}.") from None


def _reason(error: Exception) -> str:
    return (getattr(error, "strerror", None) or str(error)).lower()


def _refuse_binary(name: str, start: bytes) -> None:
    if _PICKLE.match(start):
        raise InputError(
            f"{name} is a Python pickle. Loading a pickle can run any code, so it is never read. "
            "Export its contents as JSONL or CSV, or use SGLang's request log (--log-requests)."
        )
    for magic, advice in _NOT_TEXT:
        if start.startswith(magic):
            raise InputError(f"{name} is {advice}.")


def _encoding(start: bytes) -> str:
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    # Unmarked UTF-16 shows in the zero that is half of every ASCII character.
    even, odd = start[0:400:2], start[1:400:2]
    if odd.count(0) > len(odd) / 2 > even.count(0):
        return "utf-16-le"
    return "utf-16-be" if even.count(0) > len(even) / 2 > odd.count(0) else "utf-8"


def _as_windows_1252(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8 mostly come from Excel or Notepad on Windows."""
    assert isinstance(error, UnicodeDecodeError)
    return error.object[error.start : error.end].decode("cp1252", "replace"), error.end


codecs.register_error("kvplan-windows", _as_windows_1252)


def write_atomically(path: AnyPath, data: bytes | str) -> None:
    """Afterwards the file holds all of `data`, or what it held before. Links and permissions are kept."""
    content = data.encode(errors="backslashreplace") if isinstance(data, str) else data
    given = os.path.expanduser(path)
    try:
        # Devices and pipes cannot be replaced, and /dev/stdout may stand for a file that the shell has open.
        if given.startswith(_STREAMS) or (os.path.exists(given) and not os.path.isfile(given)):
            with open(given, "ab") as stream:
                stream.write(content)
        else:
            _replace(os.path.realpath(given), content)
    except BrokenPipeError:
        raise
    except FileNotFoundError:
        raise InputError(f"Cannot write {given!r}: its folder does not exist.") from None
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot write {given!r}: {_reason(error)}.") from None


def _replace(target: str, content: bytes) -> None:
    existed = os.path.exists(target)
    if existed and not os.access(target, os.W_OK):
        raise PermissionError("the file is read-only")
    scratch = os.path.join(os.path.dirname(target), f".kvplan-{os.urandom(6).hex()}.tmp")
    try:
        with open(scratch, "xb") as stream:
            if existed:
                os.chmod(scratch, stat.S_IMODE(os.stat(target).st_mode))
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        os.replace(scratch, target)
    except BaseException:
        with suppress(OSError):
            os.unlink(scratch)
        raise
