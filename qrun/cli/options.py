"""The options that commands share. A command takes each group of options as one parameter:

def run_command(model: ModelArgument, inputs: InputOptions, engine: EngineOptions) -> int:
    session = engine.create_session(model)
    for sample in track_progress(inputs.load_samples(session.graph), "Running"):
        session.run(sample.feeds)
"""

import functools
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal, TypedDict

from typer import Argument, Option

from qrun.analysis.inputs.samples import (
    Samples,
    apply_input_shapes,
    load_input_samples,
    resolve_dimension_names,
)
from qrun.analysis.verification.arithmetic_hints import format_coverage_warning
from qrun.analysis.verification.tiered_runner import MAX_NUMPY_BYTES
from qrun.cli.startup import preload_llvm
from qrun.errors import InputError
from qrun.graph.ir import Graph
from qrun.passes.pipeline import ARITHMETICS
from qrun.report.console import print_note
from qrun.session import Session
from qrun.tensor_io.formats.image import Preprocessing

ModelArgument = Annotated[Path, Argument(metavar="MODEL", help="An ONNX file.", show_default=False)]
TokenizerOption = Annotated[
    Path | None,
    Option(metavar="PATH", help="Text: a tokenizer.json.  [default: beside the model, or one directory up]"),
]
JsonFlag = Annotated[bool, Option("--json", help="Print one JSON document and nothing else.")]


class SessionArguments(TypedDict):
    """The keyword arguments of `Session`."""

    backend: str
    threads: int | None
    arithmetic: str
    fuse: bool


@dataclass(frozen=True)
class EngineOptions:
    """Options that configure the `Session`."""

    backend: Annotated[
        Literal["native", "numpy"],
        Option(help="Generated machine code, or NumPy. Results are bit-identical."),
    ] = "native"
    threads: Annotated[
        int | None, Option(metavar="N", min=1, help="Threads to use.  [default: every core]")
    ] = None
    no_fuse: Annotated[bool, Option("--no-fuse", help="Disable operator fusion.")] = False
    arithmetic: Annotated[
        Literal[ARITHMETICS],  # type: ignore[valid-type]
        Option(metavar="NAME", help=f"One of {', '.join(ARITHMETICS)}."),
    ] = "exact"

    def get_session_arguments(self) -> SessionArguments:
        return SessionArguments(
            backend=self.backend, threads=self.threads, arithmetic=self.arithmetic, fuse=not self.no_fuse
        )

    def create_session(self, model: Path | Graph, outputs: list[str] | None = None) -> Session:
        """Return a session for `model`. Warn on stderr about operators that `arithmetic` does not cover."""
        if self.backend == "native" and isinstance(model, Path) and _is_large_file(model):
            preload_llvm()
        session = Session(model, outputs=outputs, **self.get_session_arguments())
        session.validate_outputs()
        if warning := format_coverage_warning(session):
            print_note(warning)
        return session


def _is_large_file(path: Path) -> bool:
    """Return whether the model at `path` is too large to start on NumPy. A missing file is reported later."""
    return os.path.isfile(path) and os.path.getsize(path) > MAX_NUMPY_BYTES


@dataclass(frozen=True)
class InputOptions:
    """Options that select and preprocess a model's inputs."""

    inputs: Annotated[
        list[str] | None,
        Option(
            "--inputs",
            "-i",
            metavar="SPEC...",
            help="FILE or NAME=FILE for each input (npy, npz, pb, safetensors, bin, raw, json, csv, txt, "
            "or an image), a directory of samples, or a list file with one sample per line.",
        ),
    ] = None
    random: Annotated[bool, Option("--random", help="Generate the inputs that no file provides.")] = False
    dim: Annotated[
        list[str] | None, Option(metavar="NAME=N...", help="Sizes of dynamic dimensions, such as seq=16.")
    ] = None
    shape: Annotated[
        list[str] | None, Option(metavar="NAME=AxB...", help="Shapes of inputs, such as x=1x3x224x224.")
    ] = None
    seed: Annotated[int, Option(metavar="N", help="Seed for --random.")] = 0
    split: Annotated[bool, Option("--split", help="Run each entry along the first axis as a sample.")] = False
    text: Annotated[
        list[str] | None, Option(metavar="STRING...", help="Text: one sample for each quoted string.")
    ] = None
    text_file: Annotated[
        Path | None, Option(metavar="FILE", help="Text: one sample a line, or a language model's document.")
    ] = None
    tokenizer: TokenizerOption = None
    context: Annotated[
        int | None,
        Option(metavar="N", min=2, help="Text: tokens per window of a document, or the limit of --truncate."),
    ] = None
    truncate: Annotated[
        bool, Option("--truncate", help="Text: cut samples that exceed the model's length or --context.")
    ] = False
    size: Annotated[
        str | None, Option(metavar="HxW", help="Images: the size to scale to.  [default: the model's]")
    ] = None
    resize: Annotated[
        int | None,
        Option(metavar="N", help="Images: scale the shorter side to N, then center-crop to --size."),
    ] = None
    pixel_range: Annotated[
        float | None,
        Option(metavar="X", help="Images: the value of white before --mean and --std.  [default: 1]"),
    ] = None
    mean: Annotated[str | None, Option(metavar="A,B,C", help="Images: subtract this from each channel.")] = (
        None
    )
    std: Annotated[str | None, Option(metavar="A,B,C", help="Images: then divide each channel by this.")] = (
        None
    )
    channel_order: Annotated[Literal["rgb", "bgr"], Option(help="Images: the model's channel order.")] = "rgb"
    background: Annotated[
        str | None,
        Option(metavar="COLOR", help="Images: the color under transparent pixels, such as white or #808080."),
    ] = None

    @property
    def has_text(self) -> bool:
        return bool(self.text) or self.text_file is not None

    def load_samples(
        self,
        graph: Graph,
        *,
        split_oversized: bool = False,
        is_document: bool | None = None,
        other_graphs: Sequence[Graph] = (),
        ignored_key: str = "",
    ) -> Samples:
        """Return the samples for `graph`, which are read lazily. Print each assumption as a note on stderr.

        `split_oversized` implies `--split` for a batch that exceeds the model's fixed batch size.
        `is_document` selects whether text is cut into windows. By default it is for a language model, with
        `split_oversized` or `--context`. Text must also fit `other_graphs`, which may provide the tokenizer.
        `ignored_key` names a tensor in the input files that is not an input.
        """
        if self.seed < 0:
            raise InputError(f"--seed is {self.seed}.", "Pass a non-negative integer.")
        preprocessing = Preprocessing(
            size=_parse_numbers(self.size, "--size", int, "224x224"),
            resize=self.resize,
            pixel_range=self.pixel_range,
            mean=_parse_numbers(self.mean, "--mean", float, "0.485,0.456,0.406"),
            std=_parse_numbers(self.std, "--std", float, "0.229,0.224,0.225"),
            channel_order=self.channel_order,
            background=self.background,
        )
        graph, sizes = apply_input_shapes(graph, dict(map(_parse_shape, self.shape or ())))
        dims = dict(_parse_dimension(text) for entry in self.dim or () for text in entry.split(","))
        for name, size in resolve_dimension_names(graph, dims).items():
            if sizes.setdefault(name, size) != size:
                raise InputError(
                    f"--shape sets {name!r} to {sizes[name]}, but --dim sets it to {size}.", "Remove one."
                )
        load_tensors = functools.partial(
            load_input_samples,
            specs=self.inputs or (),
            seed=self.seed if self.random else None,
            split="always" if self.split else "oversized" if split_oversized else "never",
            preprocessing=preprocessing,
            ignored_key=ignored_key,
            on_note=print_note,
        )
        if not self.has_text:
            if self.tokenizer or self.context or self.truncate:
                raise InputError(
                    "--tokenizer, --context or --truncate is set, but there is no text.",
                    "Add --text or --text-file, or remove the option.",
                )
            return load_tensors(graph, dims=sizes)
        from qrun.analysis.inputs.text import TextSource, load_text_samples
        from qrun.analysis.quality.task import infer_task

        if is_document is None:
            task = infer_task(graph)
            prefers_windows = (split_oversized or self.context is not None) and not self.truncate
            is_document = prefers_windows and task is not None and task.name == "language-model"
        source = TextSource(
            self.text or (), self.text_file, self.tokenizer, self.context, self.truncate, is_document
        )
        return load_text_samples(
            graph,
            source,
            dims=sizes,
            other_graphs=other_graphs,
            load_tensors=load_tensors,
            has_tensor_files=bool(self.inputs),
            on_note=print_note,
        )


def _parse_shape(text: str) -> tuple[str, tuple[int, ...]]:
    name, _, sizes = text.rpartition("=")
    shape = _parse_numbers(sizes.strip("[]()"), "--shape", int, "x=1x3x224x224")
    if min(shape) < 0:
        raise InputError(f"--shape got {text!r}.", "Pass non-negative sizes, such as --shape x=1x3x224x224.")
    return name, shape


def _parse_dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise InputError(
            f"--dim got {text!r}.", "Pass a name and a non-negative integer, such as --dim seq=16."
        )
    return name, int(size)


def _parse_numbers[T](
    text: str | None, option: str, parse_number: Callable[[str], T], example: str
) -> tuple[T, ...]:
    """Parse the value of `option` as numbers separated by `,` or `x`. An error message shows `example`."""
    if text is None:
        return ()
    try:
        return tuple(map(parse_number, text.lower().replace("x", ",").split(",")))
    except ValueError:
        raise InputError(f"{option} got {text!r}.", f"Use the form {option} {example}.") from None
