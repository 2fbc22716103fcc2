"""The made-up output of one server, in tests/data/server."""

from pathlib import Path

FOLDER = Path(__file__).parent / "data" / "server"
LOG = (FOLDER / "serve.log").read_text().splitlines()
SECRET = "sk-made-up-secret"


def edited(tmp_path, name, *replacements):
    """A copy of one of the files, with each (old, new) replaced."""
    text = (FOLDER / name).read_text()
    for old, new in replacements:
        assert old in text
        text = text.replace(old, new)
    (tmp_path / name).write_text(text)
    return tmp_path / name
