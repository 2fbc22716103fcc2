"""Commands whose options come from tables, so that each option is declared once. The only use of Typer."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import typer
from typer.core import TyperCommand, TyperGroup

_HELP_COLUMN = 25

Given = dict[str, Any]  # the options that the user gave, parsed, by field name
Handler = Callable[[Given], int]  # returns the exit code


class Option(NamedTuple):
    flags: str  # "--model", "-o --out", or "" for an argument
    metavar: str  # "" for a switch
    help: str
    parse: Callable[[str, str], Any] | None = None  # takes the text and the flag; None keeps the text
    field: str = ""  # where it differs from the flag's name
    repeats: bool = False
    choices: Callable[[], Iterable[str]] | None = None  # for shell completion

    @property
    def flag(self) -> str:
        return self.flags.rpartition(" ")[2]

    @property
    def name(self) -> str:
        return self.field or self.flag.lstrip("-").replace("-", "_")


class Section(NamedTuple):
    """Options that `--help` lists under one title."""

    title: str
    options: tuple[Option, ...]
    brief: bool = False  # by their flags alone


class Command(NamedTuple):
    name: str
    handler: Handler  # its docstring is the command's help
    sections: tuple[Section, ...]
    examples: tuple[str, ...] = ()
    subcommands: tuple["Command", ...] = ()

    @property
    def options(self) -> list[Option]:
        return [option for section in self.sections for option in section.options]


def build_app(root: Command, words: Sequence[str] | None) -> typer.Typer:
    """Only commands named among `words` get their options, which saves start-up time. None is all."""
    return _group(root, words, add_completion=True)


def _group(command: Command, words: Sequence[str] | None, add_completion: bool = False) -> typer.Typer:
    app = typer.Typer(
        add_completion=add_completion,
        rich_markup_mode=None,  # Rich's help takes several times as long as the rest of start-up
        pretty_exceptions_enable=False,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback(cls=_click_class(TyperGroup, command), invoke_without_command=True)(_callback(command))
    for child in command.subcommands:
        if words is not None and child.name not in words:
            child = child._replace(sections=(), subcommands=())
        if child.subcommands:
            app.add_typer(_group(child, words), name=child.name)
        else:
            app.command(child.name, cls=_click_class(TyperCommand, child))(_callback(child))
    return app


def _callback(command: Command) -> Callable[..., None]:
    def callback(context: typer.Context, **texts: Any) -> None:
        # Options in front of a subcommand count as its own.
        given = context.obj = (context.obj or {}) | _parse(command.options, texts)
        if context.invoked_subcommand:
            return
        if command.subcommands and context.parent is None and not given:
            typer.echo(context.get_help())
            return
        raise typer.Exit(command.handler(given))

    context = inspect.Parameter("context", inspect.Parameter.KEYWORD_ONLY, annotation=typer.Context)
    parameters = [context, *map(_parameter, command.options)]
    callback.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    callback.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    callback.__doc__ = command.handler.__doc__
    return callback


def _parse(options: Iterable[Option], texts: dict[str, Any]) -> Given:
    given: Given = {}
    for option in options:
        text, parse = texts[option.name], option.parse or (lambda text, _: text)
        if option.repeats and text:
            given[option.name] = tuple(parse(one, option.flag) for one in text)
        elif text is True or isinstance(text, str):
            given[option.name] = parse(text, option.flag)  # type: ignore[arg-type]
    return given


def _parameter(option: Option) -> inspect.Parameter:
    annotation: Any = bool if not option.metavar else list[str] if option.repeats else str | None
    choices = option.choices
    shared: dict[str, Any] = {
        "metavar": option.metavar or None,
        "autocompletion": (lambda: list(choices())) if choices else None,
    }
    absent: object = False if not option.metavar else [] if option.repeats else None
    if option.flags:
        default = typer.Option(absent, *option.flags.split(), **shared)
    else:
        default = typer.Argument(absent, **shared)
    default.help = option.help
    return inspect.Parameter(
        option.name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation
    )


def _click_class(base: type[Any], command: Command) -> type[Any]:
    class TableCommand(base):  # type: ignore[misc]
        def parse_args(self, context: Any, words: list[str]) -> Any:
            ours = {option.name for option in command.options}
            for parameter in self.get_params(context):
                convert = None if parameter.name in ours else parameter.process_value
                parameter.process_value = partial(_unconverted, convert)
            return super().parse_args(context, words)

        def list_commands(self, _: Any) -> list[str]:
            return [child.name for child in command.subcommands]

        def format_options(self, context: Any, formatter: Any) -> None:
            if command.subcommands:
                self.format_commands(context, formatter)
            _write_options(formatter, command)
            if context.parent is None:
                _write_option(formatter, "--install-completion", "Install completion for this shell.")
                _write_option(formatter, "--show-completion", "Print the completion script.")

        def format_epilog(self, _: Any, formatter: Any) -> None:
            if command.examples:
                formatter.write("\nExamples:\n" + "".join(f"  {line}\n" for line in command.examples))

    return TableCommand


def _unconverted(convert: Callable[[Any, Any], Any] | None, context: Any, value: Any) -> Any:
    """Our values stay text for `_parse`, and Typer's options are converted only if given.

    Its conversion imports Pydantic, which takes longer than a small simulation.
    """
    return convert(context, value) if convert and value else value


def _write_options(formatter: Any, command: Command) -> None:
    for section in command.sections:
        formatter.write(f"\n{section.title}:\n")
        if section.brief:
            flags = " ".join(option.flag for option in section.options)
            formatter.write("".join(f"  {line}\n" for line in _wrap(flags, formatter.width - 2)))
            continue
        for option in section.options:
            _write_option(
                formatter, f"{', '.join(option.flags.split())} {option.metavar}".strip(), option.help
            )


def _write_option(formatter: Any, term: str, text: str) -> None:
    indent = "\n" + " " * _HELP_COLUMN
    lead = f"  {term}".ljust(_HELP_COLUMN) if len(term) + 4 <= _HELP_COLUMN else f"  {term}{indent}"
    formatter.write(lead + indent.join(_wrap(text, formatter.width - _HELP_COLUMN)) + "\n")


def _wrap(text: str, width: int) -> list[str]:
    """Lines break at spaces alone, so that no flag is split at its hyphens."""
    from textwrap import wrap

    return wrap(text, width, break_on_hyphens=False)
