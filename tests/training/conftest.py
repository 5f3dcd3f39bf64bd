from importlib.util import find_spec

# Without the train extra these cannot be imported. `pytest -m training` then fails in the manual's tests.
collect_ignore_glob = [] if find_spec("onnx2fx") else ["test_*.py"]
