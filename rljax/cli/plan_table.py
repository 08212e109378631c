"""A plan as text, with what to change if it does not fit."""

from rljax.api.plan import Report
from rljax.api.remedies import remedies
from rljax.models import costs
from rljax.training import throughput


def describe(report: Report) -> str:
    """Sizes, memory per chip by part, arithmetic, and the verdict."""
    model, rollout, learner = report.model, report.config.rollout, report.run.loop.learners[0]
    chip, memory = model.mesh.devices.flat[0], model.memory or 0
    mesh = ", ".join(f"{axis}={size}" for axis, size in model.mesh.shape.items())
    trained = "all trained" if model.trains_all else f"LoRA of rank {report.config.lora.rank}"
    lines = [
        f"{report.config.model.name}: {costs.weights(model.config) / 1e9:.2f}B weights, {trained}",
        f"{model.mesh.size} x {chip.device_kind} as {mesh}"
        + (f", and {apart} for sampling" if (apart := report.config.mesh.sampling) else ""),
        f"{rollout.prompts} prompts of {report.prompt_tokens} tokens (data.max_prompt_tokens), "
        f"{rollout.samples} replies each of {rollout.max_new_tokens}",
        *[f"Replies of that length decoded at once: {report.at_once}"]
        * ("sampling" in report.stages),
        f"Learner rows: {learner.row_length} tokens"
        + (", rematerialised" if learner.model.decoder.remat else ""),
        "",
        f"{'Memory per chip':40}{'GB':>8}",
        *(_row(f"  {part}", size) for part, size in report.held.items() if size),
    ]
    for stage, parts in report.stages.items():
        lines += [_row(f"  {stage}: {part}", size) for part, size in parts.items() if size]
    lines += [_row(f"Peak in {stage}", report.peak(stage)) for stage in report.stages]
    lines += [_row("The chip has", memory), "", f"{'Arithmetic per step':40}{'TFLOP':>8}"]
    peak = (throughput.listed_peak(chip) or 0) * model.mesh.size
    for stage, flops in report.flops().items():
        floor = f"   {flops / peak:.3g} s at the chips' peak" if peak else ""
        lines.append(f"{'  ' + stage:40}{flops / 1e12:8.1f}{floor}")
    if report.fits:
        return "\n".join([*lines, "", "It fits."])
    lines += ["", *(f"The compiler refused {name}: {why}" for name, why in report.refused.items())]
    lines.append("It does not fit. Plan again with one of:")
    for changes in remedies(report):
        lines.append("  " + " ".join(f"--config.{key}={value}" for key, value in changes.items()))
    shorter = f"a rollout.max_new_tokens below {rollout.max_new_tokens}"
    return "\n".join([*lines, f"  a larger topology, a smaller model, or {shorter}"])


def _row(label: str, size: float) -> str:
    return f"{label:40}{size / 1e9:8.2f}"
