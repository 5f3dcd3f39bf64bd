"""The commands. Each parses, calls the library and prints; the library is imported only then."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import click

import onnxinit
from onnxinit.cli import interrupts, options, sections, streams
from onnxinit.errors import OnnxInitError
from onnxinit.options import (
    CheckOptions,
    ChoiceOptions,
    DrawOptions,
    FaultOptions,
    FileOptions,
    RetrainingOptions,
    RuleOptions,
    RunOptions,
    SlopeOptions,
    WriteOptions,
)

FAILED, UNVERIFIED = 1, 3
SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 120,
    "token_normalize_func": lambda token: token.lower().replace("_", "-"),  # MXNet spells --rnd_type
}


class Commands(click.Group):
    command_class = sections.Sectioned

    def invoke(self, ctx: click.Context) -> Any:
        """Every failure becomes one line. Under --json it is on standard output too, with any results."""
        own_words = takewhile(lambda word: word != "--", ctx.args)
        as_json = "--json" in map(str.lower, own_words)
        try:
            return super().invoke(ctx)
        except (OnnxInitError, MemoryError, click.UsageError) as error:
            from onnxinit.cli import text

            is_usage = isinstance(error, click.UsageError)
            message = _message(error)
            if as_json:
                click.echo(text.to_json(getattr(error, "result", None), error=message))
            if is_usage:
                raise
            raise click.ClickException(text.plain(message)) from error
        except KeyboardInterrupt:
            if as_json:
                click.echo('{"error": "Aborted."}')
            raise

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


def _message(error: Exception) -> str:
    if isinstance(error, click.UsageError):
        return error.format_message()
    if isinstance(error, OnnxInitError):
        return error.with_flags or str(error)
    return "Out of memory. Try a smaller --input-shape."


@click.group(cls=Commands, context_settings=SETTINGS)
@click.version_option(onnxinit.__version__, prog_name="onnxinit")
def main() -> None:
    """Give an ONNX model fresh weights, and prove that it still runs.

    \b
    Examples:
      onnxinit reinit model.onnx --kaiming
      onnxinit relu-to-prelu model.onnx
      onnxinit verify model.reinit.onnx --against model.onnx

    \b
    Exit codes: 0 done; 1 bad input, failed verification or nothing to change;
    2 bad usage; 3 written, but it could not be verified here.
    """


@main.command()
@options.models
@options.of(RuleOptions)
@options.of(DrawOptions)
@options.of(SlopeOptions)
@options.of(RetrainingOptions)
@options.of(ChoiceOptions)
@options.of(RunOptions)
@options.output
@options.of(WriteOptions)
@options.of(FileOptions)
@options.printing
def reinit(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Give every learned tensor a fresh value.

    \b
    Examples:
      onnxinit reinit model.onnx --kaiming
      onnxinit reinit model.onnx --rnd-type gaussian --factor-type out
      onnxinit reinit model.onnx --kaiming --calibrate -o healthy.onnx
      onnxinit reinit model.onnx --only 'classifier*'
      onnxinit reinit whisper-tiny/ -o fresh/
    """
    _rewrite("reinit", as_json, quiet, verbose, arguments)


@main.command()
@options.model
@options.option(
    "--slope", section="Slopes", type=float, metavar="A", help="PRelu's slope.  [default: 0 if trained, 0.25 if fresh]"
)
@options.of(SlopeOptions, "channel_shared")
@options.of(ChoiceOptions, "only", "keep", "op_types")
@options.of(RunOptions)
@options.output
@options.of(WriteOptions)
@options.of(FileOptions, "external_data")
@options.printing
def relu_to_prelu(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Swap Relu for PRelu; the weights stay.

    \b
    Examples:
      onnxinit relu-to-prelu model.onnx
      onnxinit relu-to-prelu model.onnx --slope 0.25  # changes the outputs
    """
    _rewrite("relu_to_prelu", as_json, quiet, verbose, arguments)


@main.command()
@options.models
@options.of(ChoiceOptions)
@options.of(FileOptions, "anonymize")
@options.option(
    "--weights",
    section="Retraining",
    type=options.PATH,
    metavar="FILE.safetensors",
    help="Save what is removed, for refit.",
)
@options.of(RunOptions)
@options.output
@options.of(WriteOptions)
@options.printing
def strip(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Remove every learned value; reinit fills it again.

    \b
    Examples:
      onnxinit strip model.onnx
      onnxinit reinit model.stripped.onnx --kaiming
    """
    _rewrite("strip", as_json, quiet, verbose, arguments)


@main.command()
@options.model
@options.option(
    "--from",
    "weights",
    section="Retraining",
    type=options.PATH,
    required=True,
    multiple=True,
    metavar="FILE",
    help=".safetensors, its shards' index, .npz or .onnx. May be repeated.",
)
@options.option(
    "--partial", section="Retraining", is_flag=True, help="Write the result even if some values stay random."
)
@options.of(RunOptions)
@options.output
@options.of(WriteOptions)
@options.of(FileOptions, "external_data")
@options.printing
def refit(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Put trained values back in, by name.

    \b
    Examples:
      onnxinit refit model.stripped.onnx --from weights.safetensors
      onnxinit refit model.stripped.onnx --from model.safetensors.index.json
      onnxinit refit edited_by_vendor.onnx --from trained.onnx
    """
    _rewrite("refit", as_json, quiet, verbose, arguments)


@main.command()
@options.models
@options.of(RuleOptions)
@options.of(SlopeOptions, "slope")
@options.of(ChoiceOptions)
@options.printing
def inspect(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Say what is learned, what is kept, and why.

    \b
    Examples:
      onnxinit inspect model.onnx
      onnxinit inspect model.onnx -v
      onnxinit inspect model.onnx --op-type Conv,Gemm --json
    """
    with _progress(quiet, "Inspecting"):
        result = _call("inspect", **arguments)
    _print(result, as_json, quiet, verbose)


@main.command()
@options.models
@options.option(
    "--against",
    section="Checks",
    type=options.PATH,
    metavar="SOURCE",
    help="Compare it with the model that it was made from.",
)
@options.of(CheckOptions)
@options.of(RunOptions)
@options.printing
def verify(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Check a model and run it.

    \b
    Examples:
      onnxinit verify model.onnx --device cuda
      onnxinit verify half.onnx --against float.onnx --tolerance 0.05
      onnxinit verify int8.onnx --against a.onnx --agreement 0.99 --input x/
      onnxinit verify shared.onnx --against trained.onnx --require-fresh
    """
    if not arguments["against"] and (flag := CheckOptions.of(arguments).needing_a_source()):
        raise click.UsageError(f"{flag} needs --against SOURCE.")
    _start_runtime(arguments)
    with (
        _printing_partial_results(as_json, quiet, verbose),
        _progress(quiet, "Verifying", "Samples", "Checking") as bar,
    ):
        result = _call("verify", **arguments, progress=bar)
    _print(result, as_json, quiet, verbose)
    _exit_if_unverified(result)


@main.command()
@options.models
@options.option("--plot", type=options.PATH, metavar="FILE", help="Draw one curve a model, as PNG or SVG.")
@options.option("--backward", is_flag=True, help="Show each layer's gradient too. It needs the train extra.")
@options.of(RunOptions)
@options.printing
def signal(
    models: tuple[Path, ...], plot: Path | None, as_json: bool, quiet: bool, verbose: bool, **arguments: Any
) -> None:
    """Show each layer's activation scale.

    \b
    Examples:
      onnxinit signal model.reinit.onnx
      onnxinit signal model.reinit.onnx --backward
      onnxinit signal xavier.onnx kaiming.onnx --plot signal.png
    """
    _start_runtime(arguments)
    from onnxinit.cli import plots

    if plot:
        plots.require_possible(plot, models, arguments["inputs"])
    results, problems = [], []
    for model in models:
        try:
            with _progress(quiet, "Measuring"):
                results.append(onnxinit.signal(model, **arguments))
        except OnnxInitError as error:
            problems.append(_message(error) if len(models) == 1 else f"{model}: {_message(error)}")
    with _printing_partial_results(as_json, quiet, verbose):
        try:
            if plot and results:
                plots.save(results, plot)
            if problems:
                raise OnnxInitError(" ".join(problems))
        except OnnxInitError as error:
            error.result = results or None
            raise
    _print(results, as_json, quiet, verbose)


@main.command()
@options.model
@click.argument("command", metavar="[-- COMMAND...]", nargs=-1)
@options.of(FaultOptions)
@options.option(
    "--keep", section="Choice", multiple=True, metavar="GLOB", help="Share the real values of these tensors or inputs."
)
@options.of(RunOptions)
@options.output
@options.printing
def reduce(command: tuple[str, ...], as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Cut a failing model to a bug report that can be shared.

    The fault is that COMMAND fails, with the paths of a model and its inputs in place of {model} and {inputs}.
    Without a command, it is what verify finds.

    \b
    Examples:
      onnxinit reduce model.onnx --match 'Unsupported op' -- converter {model}
      onnxinit reduce model.onnx --input x.npy -- python cmp.py {model} {inputs}
      onnxinit reduce half.onnx --device webgpu
    """
    _start_runtime(arguments)
    interrupts.forgive_one()
    gc.enable()  # Each candidate leaves an index behind.
    with _progress(quiet, "Looking for the fault", "Cutting", "Removing what is private") as bar:
        result = onnxinit.reduce(check=command or None, **arguments, progress=bar)
    _print(result, as_json, quiet, verbose)


def _rewrite(command: str, as_json: bool, quiet: bool, verbose: bool, arguments: dict[str, Any]) -> None:
    _start_runtime(arguments)
    with _progress(quiet, "Planning", "Writing", "Verifying" if arguments["verify"] else "Finishing") as progress:
        result = _call(command, **arguments, progress=progress)
    _print(result, as_json, quiet, verbose)
    _exit_if_unverified(result)


def _call(command: str, models: tuple[Path, ...] = (), **arguments: Any) -> Any:
    """Several files or a folder go to the command's form for a whole model. Others take one `model`."""
    if len(models) <= 1 and not any(map(Path.is_dir, models)):
        return getattr(onnxinit, command)(*models, **arguments)
    if len(models) == 2 and "output" in arguments and not arguments["output"] and not os.path.lexists(models[1]):
        raise OnnxInitError(f"'{models[1]}' does not exist. If it is the output, put -o before it.")
    return getattr(onnxinit, f"{command}_all")(models, **arguments)


def _start_runtime(arguments: dict[str, Any]) -> None:
    """Have ONNX Runtime's process start while this one imports the library."""
    if arguments.get("verify", True) and not arguments.get("dry_run"):
        from onnxinit.runtime.child import worker

        worker()


@contextmanager
def _printing_partial_results(as_json: bool, quiet: bool, verbose: bool) -> Iterator[None]:
    try:
        yield
    except OnnxInitError as error:
        if error.result and not as_json:
            _print(error.result, False, quiet, verbose)
        raise


def _print(result: object, as_json: bool, quiet: bool, verbose: bool) -> None:
    from onnxinit.cli import summaries, text

    if as_json:
        click.echo(text.to_json(result))
    elif not quiet:
        text.show(summaries.summarize(result, verbose))


def _exit_if_unverified(result: Any) -> None:
    from onnxinit.cli import text

    several = getattr(result, "models", None)
    unverified = [each for each in several or [result] if each.verification.status == "unverified"]
    for each in unverified:
        where = f"{each.source}: " if several else ""
        click.echo(text.plain(f"{where}Not verified. {each.verification.reason}"), err=True)
    if unverified:
        raise click.exceptions.Exit(UNVERIFIED)


@contextmanager
def _progress(quiet: bool, *stages: str) -> Iterator[Any]:
    if quiet or not (sys.stderr and sys.stderr.isatty()):
        yield None
    else:
        from onnxinit.cli.progress import bar

        with bar(stages) as advance:
            yield advance


def run() -> None:
    """The console script. It has the process to itself, so it may tune it."""
    gc.disable()  # The index of a large graph is millions of live objects, and nothing else is garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on the writer's cores.
    streams.reserve_stdout()
    status = FAILED
    atexit.register(lambda: os._exit(status))  # It runs last, and spares the interpreter taking itself apart.
    try:
        with interrupts.prompt():
            main(windows_expand_args=False)  # Click would match the glob of a --keep against the names of files.
    except SystemExit as end:
        status = int(end.code or 0)
    except OSError as error:  # The library explains its own, so this is one of printing.
        streams.give_up(error)
