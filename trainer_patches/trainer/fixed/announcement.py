"""What a run has decided before its first step, and why, in a few lines."""

from neuron_hf.shapes.plan import Plan
from neuron_hf.trainer_patches.trainer import trl_trainers
from neuron_hf.trainer_patches.trainer.fixed import eligibility
from neuron_hf.trainer_patches.trainer.fixed.boundary import TrainerBoundary


def of(boundary: TrainerBoundary) -> str:
    trainer, training, evaluation = boundary.trainer, boundary.training, boundary.evaluation
    args, plan = trainer.args, training.batches or boundary.plan
    rows = {"planned shapes": "from the first batch, since the data's lengths cannot be read"}
    if plan.shapes:
        rows["planned shapes"] = f"{_shapes(plan)}, to balance padding against compiling for this data and these steps"
    if evaluation.batches and evaluation.batches.shapes:
        rows["in evaluation"] = _shapes(evaluation.batches)
    if training.generated_rows and not args.use_vllm:
        longest = max(training.prompts, default=0)
        rows["generation"] = f"{training.generated_rows} rows a round, for prompts of up to {longest:,} tokens"
    foreseen = eligibility.foresight(trainer)
    if not foreseen.training:
        rows["compiling"] = f"in the first steps, since {eligibility.obstacle(trainer) or 'another rank differs'}"
    elif trainer.eval_dataset is not None and not foreseen.evaluation:
        rows["compiling"] = "now, and at the first evaluation, since `compute_metrics` may read anything"
    else:
        rows["compiling"] = "now, so that no step waits for it but the first, which adds the optimizer"

    cores, tp_size = args.world_size, trl_trainers.tp_size(trainer)
    split = "sharded" if trainer.is_fsdp_enabled or tp_size > 1 else "copied"
    place = "1 core" if cores == 1 else f"{cores} cores, with the model {split}"
    heading = f"plan for {trainer.state.max_steps:,} step{'s' * (trainer.state.max_steps != 1)} on {place}"
    return "\n".join([heading, *(f"  {name:<16} {text}" for name, text in rows.items())])


def _shapes(plan: Plan) -> str:
    return "; ".join(map(str, plan.shapes))
