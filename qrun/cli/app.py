"""Assemble the Typer application from the command modules."""

import contextlib
import dataclasses
import functools
import inspect
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer.core import TyperCommand, TyperGroup

from qrun import __version__
from qrun.cli.exit_codes import PipeClosedError
from qrun.cli.startup import enable_fast_conversion, import_without_gc
from qrun.cli.wildcards import expand_path_arguments
from qrun.errors import InputError

if TYPE_CHECKING:
    from typer._click import Command, Context, HelpFormatter

_EXAMPLES = (
    "qrun model.onnx --inputs x.npy",
    "qrun model.onnx --random --top 5",
    "qrun verify tests/ --exact",
    "qrun run --help",
)
_MIN_SIMILARITY = 0.7  # Lower ratios suggest commands that share only a suffix.
_HELP_SECTIONS = {
    "InputOptions": "Input options",
    "ToleranceOptions": "Tolerance options",
    "EngineOptions": "Engine options",
}
"""The help section of the fields of each shared option class."""
_SECTION_PREFIX = re.compile(r"(Image|Text)s?: ")
"""An option whose help starts with this prefix has a section of that name."""
_RANGE_SUFFIX = re.compile(r"\s*\[x>=\d+\]|; x>=\d+(?=\])")
"""Typer's notation for a lower bound, which the error message for a smaller value states more clearly."""
_CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}


def build_app(summaries: Mapping[str, str]) -> TyperGroup:
    """Return the root command. `summaries` maps each subcommand's name to its one-line help."""
    app = typer.Typer(rich_markup_mode=None, context_settings=_CONTEXT_SETTINGS)
    app.callback(
        cls=_LazyCommandGroup,
        invoke_without_command=True,
        epilog=_format_epilog(_EXAMPLES),
        subcommand_metavar="MODEL | COMMAND [ARGS]...",
    )(_handle_root_options)
    group = typer.main.get_command(app)
    assert isinstance(group, _LazyCommandGroup)
    group.commands = {name: TyperCommand(name, short_help=summary) for name, summary in summaries.items()}
    return group


def _handle_root_options(
    context: typer.Context,
    version: Annotated[bool, typer.Option("--version", help="Show the version and exit.")] = False,
) -> int:
    """Run quantized ONNX models: one exact answer on every machine.

    Exit status: 0 success; 1 mismatch; 2 error (cannot read, run or write).
    """
    if version:
        typer.echo(f"qrun {__version__}")
        raise typer.Exit()
    if context.invoked_subcommand is None:
        typer.echo(context.get_help(), err=True)
        return 2
    return 0


@contextlib.contextmanager
def _translate_broken_pipe() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:  # Typer would exit with 1, which is the status for a mismatch.
        raise PipeClosedError from None


class _LazyCommandGroup(TyperGroup):
    """The root group, which imports a subcommand only when it is invoked. The default subcommand is `run`."""

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        for parameter in self.get_params(ctx):
            enable_fast_conversion(parameter)
        root_arguments = {*self.commands, *(flag for option in self.get_params(ctx) for flag in option.opts)}
        if args and args[0] not in root_arguments:
            self._raise_if_unknown_command(args[0])
            args = ["run", *args]
        with _translate_broken_pipe():
            return super().parse_args(ctx, args)

    def _raise_if_unknown_command(self, word: str) -> None:
        """Reject `word` if it is neither an option nor a path, so that it must be meant as a command."""
        if not re.fullmatch(r"[A-Za-z][\w-]*", word) or os.path.exists(word):
            return
        import difflib

        suggestions = difflib.get_close_matches(word.lower(), self.commands, n=1, cutoff=_MIN_SIMILARITY)
        remedy = f"Did you mean `qrun {suggestions[0]}`? " if suggestions else ""
        raise InputError(
            f"there is no command or file {word!r}.", f"{remedy}The commands are {', '.join(self.commands)}."
        )

    def invoke(self, ctx: Context) -> object:
        with _translate_broken_pipe():
            return super().invoke(ctx)

    def resolve_command(self, ctx: Context, args: list[str]) -> tuple[str | None, Command, list[str]]:
        name, _, remaining_args = super().resolve_command(ctx, args)
        module = import_without_gc(f"qrun.cli.{name}")
        app = typer.Typer(rich_markup_mode=None, add_completion=False)
        app.command(name, cls=_MultiValueCommand, epilog=_format_epilog(module.EXAMPLES))(
            _wrap_command(module.run_command)
        )
        return name, typer.main.get_command(app), remaining_args


class _MultiValueCommand(TyperCommand):
    """A subcommand that parses `--inputs a b` as `--inputs a --inputs b`.

    The values of a list option end at the next option or `.onnx` path. The help groups the shared options.
    """

    def format_options(self, ctx: Context, formatter: HelpFormatter) -> None:
        sections = getattr(self.callback, "help_sections", {})
        records_by_section: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                section = "Arguments" if parameter.param_type_name == "argument" else "Options"
                section = sections.get(parameter.name, section)
                flags, text = record
                if match := _SECTION_PREFIX.match(text):
                    section = f"{match[1]} options"
                    text = text[match.end() :][:1].upper() + text[match.end() + 1 :]
                records_by_section.setdefault(section, []).append((flags, _RANGE_SUFFIX.sub("", text)))
        for section, records in records_by_section.items():
            if records:
                with formatter.section(section):
                    formatter.write_dl(records)

    def parse_args(self, ctx: Context, args: list[str]) -> list[str]:
        assert self.callback is not None
        declared = inspect.signature(self.callback).parameters
        annotations = {name: parameter.annotation for name, parameter in declared.items()}
        for parameter in self.get_params(ctx):
            enable_fast_conversion(parameter, annotations.get(parameter.name or ""))
        list_flags = {list_flag for option in self.params if option.multiple for list_flag in option.opts}
        expanded_args: list[str] = []
        list_flag = None
        for argument in args:
            if argument.startswith("-") or argument.lower().endswith(".onnx"):
                name = argument.partition("=")[0]
                list_flag = name if name in list_flags else None
            elif list_flag and expanded_args[-1] != list_flag:
                expanded_args.append(list_flag)
            expanded_args.append(argument)
        return super().parse_args(ctx, expanded_args)


def _wrap_command(command: Callable[..., int | None]) -> Callable[..., int | None]:
    """Wrap `command` for Typer: replace each dataclass parameter by its fields, and expand wildcards."""
    parameters: list[inspect.Parameter] = []
    option_classes = {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        option_class = parameter.annotation
        if isinstance(option_class, type) and dataclasses.is_dataclass(option_class):
            option_classes[parameter.name] = option_class
            parameters += inspect.signature(option_class, eval_str=True).parameters.values()
        else:
            parameters.append(parameter)

    @functools.wraps(command)
    def call_command(**values: Any) -> int | None:
        values = expand_path_arguments(values)
        for name, option_class in option_classes.items():
            values[name] = option_class(
                **{field.name: values.pop(field.name) for field in dataclasses.fields(option_class)}
            )
        return command(**values)

    keyword_parameters = [parameter.replace(kind=inspect.Parameter.KEYWORD_ONLY) for parameter in parameters]
    call_command.__signature__ = inspect.Signature(keyword_parameters)  # type: ignore[attr-defined]
    call_command.help_sections = {  # type: ignore[attr-defined]
        field.name: _HELP_SECTIONS[base.__name__]
        for option_class in option_classes.values()
        for base in option_class.__mro__
        if base.__name__ in _HELP_SECTIONS
        for field in dataclasses.fields(base)
    }
    call_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return call_command


def _format_epilog(examples: Sequence[str]) -> str:
    """Return the examples section of a help text. The backspace character disables Typer's rewrapping."""
    return "\b\nExamples:\n" + "\n".join(f"  {line}" for line in examples)
