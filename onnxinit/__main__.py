"""`python -m onnxinit`."""

from onnxinit.cli.main import run

run()
