"""The work of judging a model grows no faster than the model. It is counted in calls, since times vary."""

import cProfile

import pytest
from helpers import build

import onnxinit

SHARED = {"weight": ("MatMul", (16, 16)), "table": ("Add", (4, 16)), "vector": ("Mul", (16,)), "scalar": ("Mul", ())}


def calls_to_inspect(operator, shape, readers):
    nodes = "  ".join(f"a{at} = {operator}(h{at}, w)  h{at + 1} = Tanh(a{at})" for at in range(readers))
    model = build(f"(float[4,16] h0) => (float[4,16] h{readers}) {{ {nodes} }}", w=shape)
    with cProfile.Profile() as profile:
        onnxinit.inspect(model)
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize("kind", SHARED)
def test_four_times_the_readers_of_one_tensor_take_about_four_times_the_work(kind):
    _, few, many = (calls_to_inspect(*SHARED[kind], readers) for readers in (1, 100, 400))  # The first one imports.
    assert many < 5 * few
