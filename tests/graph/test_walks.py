"""The one walk that every search of the graph uses."""

from onnxinit.graph.walks import walk

EDGES = {"a": "bc", "b": "da", "c": "de", "d": "f", "e": "", "f": "a"}


def test_it_is_breadth_first_and_visits_each_item_once():
    assert "".join(walk("a", EDGES.get)) == "abcdef"


def test_its_limits():
    assert "".join(walk("a", EDGES.get, max_steps=2)) == "abc"
    assert "".join(walk("a", EDGES.get, max_items=4)) == "abcd"
