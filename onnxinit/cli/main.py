"""The commands. Each parses, calls the library and prints; the library is imported only then."""

import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

import onnxinit
from onnxinit.cli import interrupts, options
from onnxinit.errors import OnnxInitError
from onnxinit.runtime import process

if TYPE_CHECKING:
    from onnxinit.records import Verification

FAILED, UNVERIFIED = 1, 3
SETTINGS = {
    "help_option_names": ["-h", "--help"],
    "max_content_width": 120,
    "token_normalize_func": lambda token: token.lower().replace("_", "-"),  # MXNet spells --rnd_type
}


class Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except (OnnxInitError, MemoryError) as error:
            from onnxinit.cli.text import plain

            message = str(error) if isinstance(error, OnnxInitError) else "Out of memory. Try a smaller --input-shape."
            raise click.ClickException(plain(message)) from error

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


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
@options.model
@options.rule
@click.option("--seed", type=int, default=0, show_default=True, metavar="N", help="The same seed gives the same file.")
@options.flag("--calibrate", help="Scale each layer so that its output has RMS 1.")
@options.flag("--zero-residual", help="Start each residual branch at zero.")
@click.option(
    "--jitter", type=float, default=0, metavar="STD", help="Draw biases and norms around their neutral values."
)
@options.flag("--prelu", help="Also swap Relu for PRelu.")
@options.slopes
@options.tensors
@click.option("--scrub/--no-scrub", default=True, help="Remove the author's paths and source lines.  [default: scrub]")
@options.running
@options.writing
@options.external_data
@options.printing
def reinit(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Give every learned tensor a fresh value.

    \b
    Examples:
      onnxinit reinit model.onnx --kaiming
      onnxinit reinit model.onnx --rnd-type gaussian --factor-type out --magnitude 2
      onnxinit reinit model.onnx --kaiming --calibrate -o healthy.onnx
      onnxinit reinit model.onnx --only 'classifier*'
    """
    with _progress(quiet) as progress:
        result = onnxinit.reinit(**arguments, progress=progress)
    _print(result, as_json, quiet, verbose)
    _exit_if_unverified(result.verification)


@main.command()
@options.model
@options.slopes
@options.choice
@options.running
@options.writing
@options.external_data
@options.printing
def relu_to_prelu(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Swap Relu for PRelu; the weights stay.

    \b
    Examples:
      onnxinit relu-to-prelu model.onnx
      onnxinit relu-to-prelu model.onnx --slope 0    # keeps a trained model's function
    """
    with _progress(quiet) as progress:
        result = onnxinit.relu_to_prelu(**arguments, progress=progress)
    _print(result, as_json, quiet, verbose)
    _exit_if_unverified(result.verification)


@main.command()
@options.model
@options.tensors
@options.running
@options.writing
@options.printing
def strip(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """Remove every learned value; reinit fills it again.

    \b
    Examples:
      onnxinit strip model.onnx
      onnxinit reinit model.stripped.onnx --kaiming
    """
    with _progress(quiet) as progress:
        result = onnxinit.strip(**arguments, progress=progress)
    _print(result, as_json, quiet, verbose)
    _exit_if_unverified(result.verification)


@main.command()
@options.model
@options.rule
@options.slope
@options.tensors
@options.printing
def inspect(as_json: bool, quiet: bool, verbose: bool, **arguments: Any) -> None:
    """List each stored tensor's role, fans and verdict.

    \b
    Examples:
      onnxinit inspect model.onnx
      onnxinit inspect model.onnx --op-type Conv,Gemm --json
    """
    _print(onnxinit.inspect(**arguments), as_json, quiet, verbose)


@main.command()
@options.model
@click.option("--against", type=options.PATH, metavar="SOURCE", help="Compare it with the model that it was made from.")
@options.flag("--require-fresh", help="Exit 1 if anything learned by SOURCE survives.")
@options.running
@options.printing
def verify(as_json: bool, quiet: bool, verbose: bool, require_fresh: bool, **arguments: Any) -> None:
    """Check a model and run it.

    \b
    Examples:
      onnxinit verify model.onnx --device cuda
      onnxinit verify shared.onnx --against trained.onnx --require-fresh
    """
    from onnxinit.pipeline.verify import require_freshness

    if require_fresh and not arguments["against"]:
        raise click.UsageError("--require-fresh needs --against SOURCE.")
    result = onnxinit.verify(**arguments)
    _print(result, as_json, quiet, verbose)
    if require_fresh and result.audit:
        require_freshness(result.audit)
    _exit_if_unverified(result.verification)


@main.command()
@click.argument("models", metavar="MODEL...", type=options.PATH, nargs=-1, required=True)
@click.option("--plot", type=options.PATH, metavar="FILE", help="Draw one curve a model, as PNG or SVG.")
@options.running
@options.printing
def signal(
    models: tuple[Path, ...], plot: Path | None, as_json: bool, quiet: bool, verbose: bool, **arguments: Any
) -> None:
    """Show each layer's activation scale.

    \b
    Examples:
      onnxinit signal model.reinit.onnx
      onnxinit signal xavier.onnx kaiming.onnx calibrated.onnx --plot signal.png
    """
    from onnxinit.cli import plots

    if plot:
        plots.require_possible(plot, models)
    results = [onnxinit.signal(model, **arguments) for model in models]
    if plot:
        plots.save(results, plot)
    _print(results, as_json, quiet, verbose)


def _print(result: object, as_json: bool, quiet: bool, verbose: bool) -> None:
    from onnxinit.cli import summaries, text

    if as_json:
        click.echo(text.to_json(result))
    elif not quiet:
        text.show(summaries.summarize(result, verbose))


def _exit_if_unverified(verification: "Verification") -> None:
    from onnxinit.cli import text

    if verification.status == "unverified":
        click.echo(text.plain(f"Not verified. {verification.reason}"), err=True)
        raise click.exceptions.Exit(UNVERIFIED)


@contextmanager
def _progress(quiet: bool) -> Iterator[Any]:
    if quiet or not sys.stderr.isatty():
        yield None
    else:
        from onnxinit.cli.progress import bar

        with bar() as advance:
            yield advance


def run() -> None:
    """The console script. It has the process to itself, so it may tune it."""
    process.claim()
    gc.disable()  # The index of a large graph is millions of live objects, and nothing else is garbage.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")  # NumPy's idle threads would spin on the writer's cores.
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        with interrupts.prompt():
            main()
    finally:
        gc.freeze()  # Otherwise the interpreter walks all those objects on its way out.
