"""Finds the smallest change with which a job fits. A rough forecast picks what to try, and only a trial decides."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from neuron_hf import hardware
from neuron_hf.errors import UsageError
from neuron_hf.recipes import layout
from neuron_hf.recipes.catalog import Recipe
from neuron_hf.recipes.layout import Hardware
from neuron_hf.rehearsal.sizing import results
from neuron_hf.rehearsal.sizing.results import Suggestion, Trial

MOST_TRIALS = 5
MOST_NODES = 128
SHORTEST = 128
CAUTION = 0.96  # forecasts err low, so each miss lowers the target of the next by this factor
_LARGE_INSTANCE = "trn2.48xlarge"
_FOUR_BITS = ("load_in_4bit=true", "bnb_4bit_quant_type=nf4", "use_bnb_nested_quant=true")
_STATE = (results.WEIGHTS, results.GRADIENTS, results.OPTIMIZER, results.OTHER_MODELS)
_BATCH, _EVAL_BATCH = "per_device_train_batch_size", "per_device_eval_batch_size"
_ACCUMULATION, _CHECKPOINTING = "gradient_accumulation_steps", "gradient_checkpointing"


class Choice(NamedTuple):
    hardware: Hardware
    settings: dict[str, int]

    @property
    def global_batch(self) -> int:
        return self.settings[_BATCH] * self.settings[_ACCUMULATION] * self.hardware.data_ranks


def suggest(
    recipe: Recipe, first: Trial, capacity: int, try_with: Callable[[Sequence[str]], Trial]
) -> Suggestion | None:
    """`try_with(overrides)` sizes the recipe with those added."""
    start = Choice(recipe.hardware, first.settings)
    misses, refused = [(start, first)], []  # type: ignore[var-annotated]
    while len(misses) + len(refused) <= MOST_TRIALS:
        target = capacity * CAUTION ** (len(misses) - 1)
        choices = _choices(start, first, any(trial.phase == "evaluation" for _, trial in misses))
        hopeful = (each for each in choices if all(_forecast(*miss, each) <= target for miss in misses))
        if (choice := next((each for each in hopeful if each not in refused), None)) is None:
            break
        overrides = _overrides(start, choice, recipe)
        try:
            trial = try_with(overrides)
        except UsageError:  # TRL refuses these settings together
            refused.append(choice)
            continue
        if trial.peak_bytes <= capacity:
            return Suggestion(overrides, str(choice.hardware), trial.peak_bytes, choice.global_batch)
        misses.append((choice, trial))
    return None


def quantized(
    recipe: Recipe, first: Trial, capacity: int, try_with: Callable[[Sequence[str]], Trial]
) -> Suggestion | None:
    """For LoRA, if the frozen weights are what is in the way."""
    is_open = recipe.arguments.get("use_peft") and not recipe.arguments.get("load_in_4bit") and recipe.hardware.tp == 1
    if is_open and first.peak_bytes - first.parts.get(results.WEIGHTS, 0) * 7 // 8 <= capacity:
        with suppress(UsageError):  # bitsandbytes is missing, or cannot take this model
            if (peak := try_with(_FOUR_BITS).peak_bytes) <= capacity:
                batch = Choice(recipe.hardware, first.settings).global_batch
                return Suggestion(_FOUR_BITS, str(recipe.hardware), peak, batch)
    return None


def shorter(
    recipe: Recipe, first: Trial, capacity: int, try_with: Callable[[Sequence[str]], Trial]
) -> Suggestion | None:
    """The longest of the halved lengths that fits the job's own hardware, unless the model's state alone does not."""
    key = "max_completion_length" if "max_completion_length" in first.settings else "max_length"
    length, trial = first.settings.get(key) or 0, first
    for _ in range(MOST_TRIALS):
        state = sum(trial.parts.get(part, 0) for part in _STATE)
        if state >= capacity or length // 2 < SHORTEST:
            break
        # Memory may grow as fast as the square of the length, so a longer one than this cannot fit.
        most = length * math.sqrt((capacity - state) / (trial.peak_bytes - state))
        while length > max(most, 2 * SHORTEST - 1):
            length //= 2
        try:
            trial = try_with(overrides := (f"{key}={length}",))
        except UsageError:
            break
        if trial.peak_bytes <= capacity:
            batch = Choice(recipe.hardware, first.settings).global_batch
            return Suggestion(overrides, str(recipe.hardware), trial.peak_bytes, batch)
    return None


def _choices(start: Choice, first: Trial, shrinks_evaluation: bool) -> Iterator[Choice]:
    """The fewest cores first. On each layout, the settings as they are, then checkpointing, then smaller batches."""
    before = start.settings
    for place in _layouts(start.hardware, first):
        share = max(1, start.global_batch // place.data_ranks)
        batches = [size for size in range(min(share, before[_BATCH]), 0, -1) if share % size == 0]
        for checkpointing, batch in [(before[_CHECKPOINTING], batches[0]), *((True, size) for size in batches)]:
            settings = before | {_CHECKPOINTING: checkpointing, _BATCH: batch, _ACCUMULATION: share // batch}
            if "steps_per_generation" in before:  # a round of generation keeps its size
                rounds = before["steps_per_generation"] * settings[_ACCUMULATION]
                settings["steps_per_generation"] = max(1, rounds // before[_ACCUMULATION])
            if shrinks_evaluation:
                group = before.get("num_generations_eval") or before.get("num_generations", 1)
                settings[_EVAL_BATCH] = min(before[_EVAL_BATCH], max(group, batch // group * group))
            yield Choice(place, settings)


def _layouts(start: Hardware, first: Trial) -> Iterator[Hardware]:
    yield start
    own = hardware.instance(start.instance)
    large = own if own.efa_devices else hardware.instance(_LARGE_INSTANCE)
    places = [(own.name, start.nodes, start.cores_per_node)]
    larger = [(own.name, 1, cores) for cores in (2, hardware.CORES_A_CHIP)]
    larger += [(large.name, 2**power, large.cores) for power in range(MOST_NODES.bit_length())]
    places += [place for place in larger if place[1] * place[2] > start.cores]
    axes = zip((start.ep, start.cp, start.tp), (first.ep_sizes, first.cp_sizes, first.tp_sizes), strict=True)
    # Expert parallelism is the last resort, since it multiplies the experts' arithmetic.
    splits = list(itertools.product(*(sorted(x for x in {own, *sizes} if x >= own) for own, sizes in axes)))
    for (instance, nodes, cores), (ep, cp, tp) in itertools.product(places, splits):
        if cp * tp <= max(*first.cp_sizes, tp, start.cp * start.tp):
            with suppress(UsageError):  # the sizes do not divide these cores
                yield layout.lay_out(instance, nodes, cores, "all", tp, cp, ep)


def _forecast(tried: Choice, trial: Trial, choice: Choice) -> float:
    """What the blocks of a known peak would shrink to. Another moment may then be the peak, so this errs low."""
    old, new = tried.hardware, choice.hardware
    batch = _EVAL_BATCH if trial.phase == "evaluation" else _BATCH
    rows = choice.settings[batch] / tried.settings[batch]
    starts_checkpointing = choice.settings[_CHECKPOINTING] and not tried.settings[_CHECKPOINTING]
    scales = dict.fromkeys(_STATE, old.dp_shard * old.cp * old.tp / (new.dp_shard * new.cp * new.tp))
    scales[results.COLLECTIVES] = old.tp * old.ep / (new.tp * new.ep)
    rows *= old.cp * old.ep / (new.cp * new.ep)  # the experts' gradients are made among the activations
    scales[results.ACTIVATIONS] = 0 if starts_checkpointing and trial.phase == "training" else rows * old.tp / new.tp
    scales[results.HEAD] = old.tp / new.tp if old.sharded == new.sharded else 0
    if new.sharded and not old.sharded:
        scales[results.COLLECTIVES] = 0  # DDP's buckets go
    return sum(size * scales.get(part, old.tp / new.tp) for part, size in trial.parts.items())


def _overrides(start: Choice, choice: Choice, recipe: Recipe) -> tuple[str, ...]:
    changed: dict[str, object] = {
        name: value for name, value in choice.settings.items() if value != start.settings[name]
    }
    if "steps_per_generation" not in recipe.arguments:  # TRL derives it
        changed.pop("steps_per_generation", None)
    if _CHECKPOINTING in changed and "activation_checkpointing" in recipe.arguments:  # its newer name
        changed["activation_checkpointing"] = changed[_CHECKPOINTING]
    if choice.hardware != start.hardware:
        for name in layout.FIELDS:
            # The recipe may say `all`, which would follow the other fields.
            if (value := getattr(choice.hardware, name)) != getattr(start.hardware, name) or name == "dp_shard":
                changed[f"hardware.{name}"] = value
    return tuple(f"{name}={str(value).lower()}" for name, value in changed.items())
