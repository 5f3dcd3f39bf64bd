"""Each kind of output is compared in its own terms."""

import math

import numpy as np
import pytest
from helpers import noise

from onnxinit.compare.outputs import Comparer
from onnxinit.compare.terms import Terms

PICKED = Terms(is_ranked=True, is_selection=True)


def compare(new, old, terms=None):
    return Comparer({"y": terms or Terms()}).compare({"y": new}, {"y": old})["y"]


def detections(count, seed=0):
    """Rows of two corners in pixels, a score and a label, with the best first."""
    rng = np.random.default_rng(seed)
    corners = rng.uniform(0, 600, (count, 2))
    scores = np.sort(rng.uniform(0.3, 1, count))[::-1]
    return np.c_[corners, corners + rng.uniform(20, 60, (count, 2)), scores, rng.integers(0, 9, count)].astype("f")


@pytest.mark.parametrize("axes", [(0, 1, 2), (0, 2, 1)])
def test_boxes_in_pixels_do_not_hide_scores_that_were_rounded_away(axes):
    old = np.concatenate([300 + 99 * noise(1, 4, 500), abs(noise(1, 8, 500)) / 9], 1)
    new = old * np.float32([1] * 4 + [0] * 8)[:, None]
    assert compare(new.transpose(axes), old.transpose(axes)).change >= 0.9
    assert compare(old.astype(np.float16).transpose(axes), old.transpose(axes)).change < 0.001


@pytest.mark.parametrize("fill", [-1e9, -math.inf])
def test_a_fill_is_set_aside_unless_it_has_moved(fill):
    def masked(values, start):
        return np.where(np.arange(64) < start, values, fill).astype("f")

    old, terms = masked(noise(4, 64), 40), Terms(fills=(fill,))
    assert compare(old, old, terms).change == 0
    assert compare(masked(noise(4, 64, seed=1), 40), old, terms).change > 0.5
    assert compare(masked(noise(4, 64), 39), old, terms).change > 0.5


@pytest.mark.parametrize("old", [np.arange(1000, 1008), np.array([*"abcdefgh"], object), np.arange(8) % 2 == 0])
def test_integers_and_words_go_by_the_share_that_differs(old):
    assert compare(old[[1, 0, *range(2, 8)]], old).change == 0.25


def test_a_map_s_keys_and_values_both_count():
    old = [{"cat": 0.9, "dog": 0.1}]
    assert compare([{"dog": 0.1, "cat": 0.9}], old).change == 0
    assert compare([{"cat": 0.1, "dog": 0.9}], old).change > 0.5
    assert compare([{"cat": 0.9, "fox": 0.1}], old).change > 0.5


@pytest.mark.parametrize("new", [noise(2, 4), np.array(["a"] * 4, object), [noise(4)], None, np.full(4, np.nan)])
def test_what_cannot_be_compared_is_infinitely_far(new):
    assert compare(new, noise(4)).change == math.inf


def test_detections_that_only_changed_places_match():
    old = detections(20)
    old[5, 4] = old[4, 4]
    found = compare(old[[0, 1, 2, 3, 5, 4, *range(6, 20)]], old, PICKED)
    assert (found.change, found.task, found.agreeing.ratio) == (0, "detections", 1)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda rows: rows[:10],
        lambda rows: rows[:0],
        lambda rows: rows[::-1],
        lambda rows: rows + np.float32([0, 0, 0, 0, 0, 1]),
        lambda rows: rows + np.float32([40, 0, 40, 0, 0, 0]),
        lambda rows: rows * np.float32([1, 1, 1, 1, 0.5, 1]),
    ],
    ids=["fewer", "none", "worst first", "labels", "moved", "scores"],
)
def test_other_detections_do_not(spoil):
    assert compare(spoil(detections(20)), detections(20), PICKED).change > 0.2


def test_detections_where_the_source_has_none_all_differ():
    assert compare(detections(200), detections(0), PICKED).change == 1


def test_scores_get_their_top_class_and_embeddings_their_cosine():
    old = np.eye(4, dtype="f")
    new = old[[1, 1, 2, 3]]
    assert compare(new, old, Terms(is_head=True, has_scores=True)).agreeing.ratio == 0.75
    found = compare(new, old)
    assert (found.task, found.cosine.ratio) == (None, 0.75)


def test_an_offset_that_all_logits_share_hides_nothing():
    old = noise(1, 100) - 50
    assert compare(np.roll(old, 1), old, Terms(is_head=True)).change > 1
    assert compare(old + 0.1, old, Terms(is_head=True)).change < 0.01


def test_a_dead_channel_may_be_flushed_but_a_small_unit_may_not():
    def flushed(size):
        old = noise(64, 8) * np.float32([1] * 7 + [size])
        return compare(old * np.float32([1] * 7 + [0]), old).change

    assert flushed(1e-8) < 0.01 < 0.9 < flushed(1e-3)
