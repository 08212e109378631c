"""A plan as text, with what to change if it does not fit."""

from rljax import sharding
from rljax.api import topology
from rljax.api.plan import OUT_OF_MEMORY, Report
from rljax.models import costs


def describe(report: Report) -> str:
    """Sizes, memory per chip by part, arithmetic, and the verdict."""
    model, rollout, learner = report.model, report.config.rollout, report.run.loop.learners[0]
    chip, memory = model.mesh.devices.flat[0], model.memory or 0
    mesh = ", ".join(f"{axis}={size}" for axis, size in model.mesh.shape.items())
    trained = "all trained" if model.trains_all else f"LoRA of rank {report.config.lora.rank}"
    lines = [
        f"{report.config.model.name}: {costs.weights(model.config) / 1e9:.2f}B weights, {trained}",
        f"{model.mesh.size} x {chip.device_kind} as {mesh}",
        f"{rollout.prompts} prompts of {report.prompt_tokens} tokens (data.max_prompt_tokens), "
        f"{rollout.samples} replies each of {rollout.max_new_tokens}",
        f"Replies decoded at once: {report.at_once}",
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
    peak = (topology.peak_flops(chip) or 0) * model.mesh.size
    for stage, flops in report.flops().items():
        floor = f"   {flops / peak:.3g} s at the chips' peak" if peak else ""
        lines.append(f"{'  ' + stage:40}{flops / 1e12:8.1f}{floor}")
    if report.fits:
        return "\n".join([*lines, "", "It fits."])
    lines += ["", *(f"The compiler refused {name}: {why}" for name, why in report.refused.items())]
    return "\n".join([*lines, "It does not fit. Try:", *(f"  {x}" for x in _remedies(report))])


def _row(label: str, size: float) -> str:
    return f"{label:40}{size / 1e9:8.2f}"


def _remedies(report: Report) -> list[str]:
    model, config, learner = report.model, report.config, report.run.loop.learners[0]
    shape, stages, found = model.mesh.shape, report.too_large, []
    if any(why != OUT_OF_MEMORY for why in report.refused.values()):
        return ["--config.model.kernels=xla"]
    if "sampling" in stages and report.at_once > sharding.row_shards(model.mesh):
        found.append(f"--config.rollout.slots={report.at_once // 2}")
    if set(stages) - {"sampling"} and "gradients" not in report.stages["update"]:
        if not learner.model.decoder.remat:
            found.append("--config.learner.remat=always")
        shortest = report.run.loop.recipe.phases[0].rollout.shape.length
        if learner.row_length > 1.2 * shortest:
            found.append(f"--config.learner.row_length={shortest}")
    if shape["data"] > 1:
        found.append("--config.mesh.data=1 --config.mesh.fsdp=-1, to split the weights further")
    if sharding.row_shards(model.mesh) % 2 == 0:
        found.append(f"--config.mesh.tensor={2 * shape['tensor']}, with mesh.fsdp=-1")
    if model.trains_all:
        found.append("--config.lora.rank=16, which needs no optimiser state for the weights")
    if model.item_bytes == 4:
        found.append("--config.model.dtype=bfloat16")
    shorter = f"a rollout.max_new_tokens below {config.rollout.max_new_tokens}"
    return [*found, f"{shorter}, or a larger topology"]
