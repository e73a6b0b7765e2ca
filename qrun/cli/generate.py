"""`qrun generate`: stream text from a decoder language model."""

from typing import Annotated

from typer import Option

from qrun.analysis.generation.generate import DEFAULT_MAX_TOKENS, generate
from qrun.cli.options import EngineOptions, JsonFlag, ModelArgument, TokenizerOption
from qrun.report.generation import print_summary, print_text_piece
from qrun.report.json import print_json, to_json_object

EXAMPLES = (
    'qrun generate model.onnx --prompt "What is the capital of France?"',
    'qrun generate model.onnx --prompt "Once upon a time" --raw --max-tokens 50',
    'qrun generate model.onnx --prompt "A poem" --temperature 0.8 --seed 1',
)


def run_command(
    model: ModelArgument,
    *,
    prompt: Annotated[str, Option(metavar="TEXT", help="The user's message, or with --raw any text.")],
    max_tokens: Annotated[
        int, Option(metavar="N", min=1, help="The most tokens to generate.")
    ] = DEFAULT_MAX_TOKENS,
    raw: Annotated[bool, Option("--raw", help="Do not apply the model's chat template.")] = False,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Continue after the end token.")] = False,
    temperature: Annotated[
        float | None, Option(metavar="X", help="Sample, with logits divided by X.  [default: greedy]")
    ] = None,
    top_p: Annotated[
        float | None, Option(metavar="P", help="Sample from the top tokens with total probability P.")
    ] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Sample with this seed.  [default: 0]")] = None,
    tokenizer: TokenizerOption = None,
    engine: EngineOptions,
    as_json: JsonFlag = False,
) -> None:
    """Stream text from a decoder language model. The same options give the same tokens on every machine."""
    result = generate(
        model,
        prompt,
        max_tokens=max_tokens,
        raw=raw,
        ignore_eos=ignore_eos,
        temperature=temperature,
        top_p=top_p,
        seed=seed,
        tokenizer=tokenizer,
        on_text=(lambda text: None) if as_json else print_text_piece,
        **engine.get_session_arguments(),
    )
    if as_json:
        print_json({"model": model, **to_json_object(result)})
    else:
        print_summary(result)
