"""The stored tensors and their verdicts."""

import fnmatch
import glob
import re
import shlex
from collections.abc import Sequence

from onnxinit.cli.summaries.parts import ITEMS_SHOWN, Blocks, by_reason, listed, shape_text
from onnxinit.cli.text import Line, Table, counted, number
from onnxinit.constants.round_numbers import FEW
from onnxinit.draw.rules import Rule
from onnxinit.results.rewrites import Inspection, TensorReport

MAX_LISTED = 40  # learned tensors, without -v. More would push what needs a decision off the screen.
Rows = Sequence[TensorReport]


def inspection(result: Inspection, verbose: bool) -> Blocks:
    """What needs a decision comes first, then what is handed over, and then what goes."""
    tensors = result.tensors
    decisions = [*_refused(tensors, verbose), *assumed(tensors)]
    labels = dict.fromkeys(", ".join(tensor.labels) for tensor in tensors if tensor.labels)
    decisions += listed("Labels", list(labels), True)
    if decisions:
        yield from [*decisions, ""]
    settings = [each for each in tensors if _is_setting(each)]
    if verbose:
        yield tensor_table(tensors, with_std=True)
    else:
        kept = [each for each in tensors if each.action == "kept" and not _is_setting(each)]
        going = [each for each in tensors if each.action in ("drawn", "reset")]
        if kept:
            yield _kept_table(kept)
        if going:
            yield tensor_table(going, with_std=True) if len(going) <= MAX_LISTED else _role_table(going)
    yield Line("Rule", rule_text(result.rule))
    yield from totals(tensors, result.learned_remaining)
    if settings and not verbose:
        yield Line("", f"{len(settings):,} of them are settings of up to {FEW} values; -v lists every tensor")


def _is_setting(tensor: TensorReport) -> bool:
    return tensor.action == "kept" and not tensor.learned and tensor.size <= FEW


def _refused(tensors: Rows, verbose: bool) -> Blocks:
    refused = [(each.name, each.reason) for each in tensors if each.action == "refused"]
    yield from listed("Decide", by_reason(refused, verbose), True)
    if refused:
        yield Line("", "reinit refuses these. --keep leaves one as it is, and --learned fills one without values.")


def _kept_table(tensors: Rows) -> Table:
    """Each layer may have its own copy of one table, so those that are alike share a row."""
    alike: dict[tuple[str, str, str], list[str]] = {}
    for each in tensors:
        alike.setdefault((shape_text(each.shape), each.evidence, each.reason), []).append(each.name)
    rows = [(names[0], f"{len(names):,}", *facts) for facts, names in alike.items()]
    return Table(("kept~", "alike>", "shape", "evidence", "reason~"), rows)


def _role_table(tensors: Rows) -> Table:
    roles: dict[tuple[str, str], list[TensorReport]] = {}
    for each in tensors:
        roles.setdefault((each.role, each.action), []).append(each)
    rows = [
        (*key, f"{len(group):,}", f"{sum(each.size for each in group):,}", group[0].name)
        for key, group in roles.items()
    ]
    return Table(("learned", "verdict", "tensors>", "values>", "such as~"), rows)


def rule_text(rule: Rule) -> str:
    magnitude = f"{rule.magnitude:.4g}{' / (1 + slope^2)' * rule.follows_slope}"
    fans = "" if rule.fan_rule == "shape" else f" by {rule.fan_rule}"
    return f"{rule.rnd_type}, fan {rule.factor_type}{fans}, magnitude {magnitude}"


def tensor_table(tensors: Rows, with_std: bool) -> Table:
    def becomes(tensor: TensorReport) -> str:
        if tensor.std:
            around = f" around {number(tensor.mean)}" if tensor.mean else ""
            return f"{tensor.action}, std {number(tensor.std)}{around}"
        return tensor.action if tensor.mean is None else f"{tensor.action} to {number(tensor.mean)}"

    rows = [
        (
            each.name,
            shape_text(each.shape),
            each.dtype,
            each.role,
            f"{each.fan_in:.9g}/{each.fan_out:.9g}" if each.fan_in else "",
            *([number(each.spread)] if with_std else []),
            becomes(each),
            each.evidence,
            f"{each.reason} ({each.layer})" if each.layer else each.reason,
        )
        for each in tensors
    ]
    std_header = ["std>"] if with_std else []
    headers = ("tensor~", "shape", "type", "role", "fans>", *std_header, "verdict", "evidence", "reason~")
    return Table(headers, rows, spare=("type", "reason", "std", "fans", "role"))


def totals(tensors: Rows, learned_remaining: int) -> Blocks:
    labels = {"drawn": "Redrawn", "reset": "Reset", "stripped": "Stripped", "refused": "Refused", "kept": "Kept"}
    for action, label in labels.items():
        sizes = [tensor.size for tensor in tensors if tensor.action == action]
        if sizes or action == "kept":
            text = f"{counted(len(sizes), 'tensor')}, {counted(sum(sizes), 'value')}"
            if action == "kept" and sizes:
                text += f"; {_what_is_kept(tensors, learned_remaining)}"
            yield Line(label, text)


def _what_is_kept(tensors: Rows, learned_remaining: int) -> str:
    parts = []
    if learned_remaining:
        parts.append(f"{counted(learned_remaining, 'learned value')} remain")
    if unproven := sum(tensor.unproven for tensor in tensors):
        parts.append(f"{counted(unproven, 'number')} on the exporter's word alone")
    return "; ".join(parts) or "none learned"


def assumed(tensors: Rows) -> Blocks:
    """Every one is named, even without -v, since a constant must not change unannounced."""
    doubtful = {each.name: each for each in tensors if each.evidence == "assumed" and each.action != "refused"}
    if not doubtful:
        return
    yield Line("Assumed", f"{counted(len(doubtful), 'tensor')} replaced on no evidence. To save a constant, add:")
    for pattern, group in _under_globs(doubtful, tensors).items():
        first = group[0]
        what = f"{first.dtype}{shape_text(first.shape)}" if len(group) == 1 else counted(len(group), "tensor")
        yield Line("", f"  # {what}, {first.reason}", f"--keep {shlex.quote(pattern)}")


def _under_globs(doubtful: dict[str, TensorReport], tensors: Rows) -> dict[str, list[TensorReport]]:
    """If they are many, names that differ only in their numbers share a glob, unless that would keep any other."""
    if len(doubtful) <= ITEMS_SHOWN:
        return {name: [tensor] for name, tensor in doubtful.items()}
    alike: dict[str, list[TensorReport]] = {}
    for name, tensor in doubtful.items():
        alike.setdefault(re.sub(r"\d+", "*", glob.escape(name)), []).append(tensor)
    surely_learned = [each for each in tensors if each.learned and each.evidence != "assumed"]
    others = [name for each in surely_learned for name in (each.name, each.layer) if name]
    groups = {}
    for pattern, group in alike.items():
        if len(group) > 1 and not fnmatch.filter(others, pattern):
            groups[pattern] = group
        else:
            groups |= {tensor.name: [tensor] for tensor in group}
    return groups
