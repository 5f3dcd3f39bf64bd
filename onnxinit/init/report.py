"""Turn a plan into the rows of a result, one for each stored value."""

from onnxinit.init.modifiers import JITTERED
from onnxinit.init.plan import Plan
from onnxinit.results.rewrites import Action, TensorReport
from onnxinit.storage.tensors import name_of
from onnxinit.verdicts.findings import Finding


def report(plan: Plan, is_stripped: bool = False) -> tuple[TensorReport, ...]:
    return tuple(_row(plan, finding, is_stripped) for finding in plan.selection.analysis.findings)


def _row(plan: Plan, finding: Finding, is_stripped: bool) -> TensorReport:
    stored = finding.stored
    verdict = finding.verdict
    action = _action(plan, finding, is_stripped)
    is_kept_by_choice = action == "kept" and verdict.learned
    fan_in, fan_out = plan.rule.fans(verdict.layout.fans) if verdict.layout else (None, None)
    mean, std = plan.dequantized(finding).moments() if finding in plan.draws else (None, None)
    layers = finding.layers if verdict.learned else []
    return TensorReport(
        name=stored.name,
        shape=stored.shape,
        dtype=name_of(stored.data_type),
        size=stored.size,
        role=verdict.role.value,
        layer=layers[0].name if layers else None,
        learned=verdict.learned,
        action=action,
        reason="learned, but not chosen" if is_kept_by_choice else _reason(plan, finding),
        fan_in=fan_in,
        fan_out=fan_out,
        mean=mean,
        std=std,
        evidence="user" if is_kept_by_choice else verdict.evidence,
        unproven=verdict.unproven,
    )


def _action(plan: Plan, finding: Finding, is_stripped: bool) -> Action:
    if plan.selection.refusal(finding):
        return "refused"
    if finding not in plan.selection.chosen:
        return "kept"
    if is_stripped:
        return "stripped"
    draw = plan.draws.get(finding)
    if draw and draw.std and finding.verdict.role not in JITTERED:
        return "drawn"
    return "reset"


def _reason(plan: Plan, finding: Finding) -> str:
    if refusal := plan.selection.refusal(finding):
        return refusal
    reason = plan.reasons.get(finding, finding.verdict.reason)
    draw = plan.draws.get(finding)
    if draw and draw.sparse and draw.sparse.group > 1:
        return f"{reason}, {draw.sparse.kept}:{draw.sparse.group} sparse"
    return reason
