"""Read a `generate` call as stock would: Transformers merges the settings, checks them and names the processors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf
from transformers.generation import BaseStreamer, GenerationMode

from neuron_hf.generation import embeddings
from neuron_hf.generation.sampler import Sampling
from neuron_hf.model import per_row, shards
from neuron_hf.model.architecture import Architecture
from neuron_hf.model.inspection import Unsupported

PROMPT_ARGUMENTS = ("inputs", "input_ids", "attention_mask", "inputs_embeds")
_OF_THE_TEXT = ("input_ids", "attention_mask", "position_ids", "logits_processor", "negative_prompt_ids")
_HONOURED = (
    "max_length max_new_tokens min_length min_new_tokens max_time stop_strings do_sample temperature top_k top_p min_p "
    "repetition_penalty suppress_tokens num_return_sequences pad_token_id bos_token_id eos_token_id"
)
# These choose how stock computes, or belong to a mode that another option would have to select.
_WITHOUT_EFFECT = (
    "use_cache cache_implementation max_cache_len prefill_chunk_size compile_config disable_compile early_stopping "
    "length_penalty decoder_start_token_id continuous_batching_config transformers_version"
)
_KNOWN = frozenset(f"{_HONOURED} {_WITHOUT_EFFECT}".split())
# Stock applies these to the logits or the ids, and calls the model for nothing else.
_HOST_OPTIONS = (
    "num_beams bad_words_ids sequence_bias no_repeat_ngram_size encoder_no_repeat_ngram_size typical_p top_h "
    "encoder_repetition_penalty epsilon_cutoff eta_cutoff forced_bos_token_id forced_eos_token_id renormalize_logits "
    "remove_invalid_values exponential_decay_length_penalty begin_suppress_tokens watermarking_config "
    "return_dict_in_generate output_scores output_logits"
)
_ON_THE_HOST = frozenset(_HOST_OPTIONS.split())
_FOR_THE_HOST = ("logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn", "streamer", "tokenizer")
_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_STEPPED_MODES = (*_MODES, GenerationMode.BEAM_SEARCH, GenerationMode.BEAM_SAMPLE)
_EXACT_CACHES = (None, "dynamic", "static", "sliding_window", "hybrid", "hybrid_chunked")
# They need no scores and work on the host. A user's own may compare with tensors on the device.
_HOST_CRITERIA = (hf.MaxLengthCriteria, hf.MaxTimeCriteria, hf.EosTokenCriteria, hf.StopStringCriteria)


@dataclass(frozen=True)
class Options:
    ids: torch.Tensor  # [rows, width] on the host, left-padded; a prompt is repeated for each sequence to return
    prompts: list[tuple[int, ...]]
    embedded: Sequence[embeddings.Embedded | None]
    adapters: Sequence[str | None]  # None is whichever the model has active
    new_tokens: int
    sampling: Sampling
    criteria: hf.StoppingCriteriaList
    stop_tokens: frozenset[int]
    pad_token: int | None
    streamer: BaseStreamer | None


@dataclass(frozen=True)
class Stepped:
    rows: int  # beams included
    longest_prompt: int
    new_tokens: int


def read_options(
    model: hf.PreTrainedModel,
    architecture: Architecture,
    first_call: Callable[[], embeddings.FirstCall] | None,
    /,
    inputs: torch.Tensor | None = None,
    generation_config: hf.GenerationConfig | None = None,
    *,
    stopping_criteria: hf.StoppingCriteriaList | None = None,
    streamer: BaseStreamer | None = None,
    tokenizer: hf.PreTrainedTokenizerBase | None = None,
    **kwargs: object,
) -> Options:
    """Takes the arguments of `generate`, by name and with `PROMPT_ARGUMENTS` on the host. Raises `Unsupported`.

    A model with towers has a `first_call`, which gives its decoder's arguments.
    """
    sources = (generation_config, model.generation_config)
    defaults = {
        f"has_default_{name}": kwargs.get(name) is None and all(getattr(each, name, None) is None for each in sources)
        for name in ("max_length", "min_length")
    }
    config, unused = model._prepare_generation_config(generation_config, **kwargs)
    given, has_ids = unused.pop("inputs_embeds", None), inputs is not None or unused.get("input_ids") is not None
    for_towers = [name for name, x in unused.items() if isinstance(x, torch.Tensor | list) and name not in _OF_THE_TEXT]
    for name in for_towers if first_call else ():
        del unused[name]
    if isinstance(given, torch.Tensor) and not has_ids:
        unused["input_ids"] = torch.zeros(given.shape[:2], dtype=torch.long)
    if isinstance(given, torch.Tensor) and unused.get("attention_mask") is None:
        unused["attention_mask"] = torch.ones(given.shape[:2], dtype=torch.long)
    ids, mask, prompts = _read_prompts(model, inputs, config, unused, _KNOWN, _MODES)
    ids, copies = ids if has_ids else ids[:, :0], config.num_return_sequences
    width, (name, tensor) = ids.shape[1], ("input_ids", ids) if given is None else ("inputs_embeds", given)
    config = model._prepare_generated_length(
        config, **defaults, model_input_name=name, input_ids_length=width, inputs_tensor=tensor
    )
    model._validate_generated_length(config, width, defaults["has_default_max_length"])

    criteria = model._get_stopping_criteria(config, stopping_criteria or hf.StoppingCriteriaList(), tokenizer)
    if foreign := [type(criterion).__name__ for criterion in criteria if type(criterion) not in _HOST_CRITERIA]:
        raise Unsupported(f"the engine lacks the stopping criterion {foreign[0]}")
    processors = model._get_logits_processor(config, width, ids, device="cpu", model_kwargs={})
    stops = (criterion.eos_token_id for criterion in criteria if isinstance(criterion, hf.EosTokenCriteria))
    sampling, mask = _sampling(processors, config.do_sample, width), mask.repeat_interleave(copies, dim=0)
    embedded: Sequence[embeddings.Embedded | None] = [None] * len(mask)
    if first_call and (for_towers or given is not None):
        embedded = embeddings.read(first_call(), mask, architecture, has_ids)
    elif given is not None:
        call = embeddings.FirstCall({"inputs_embeds": given.repeat_interleave(copies, dim=0)})
        embedded = embeddings.read(call, mask, architecture, has_ids)
    adapters: Sequence[str | None] = [*per_row.adapter_names(model)] or [None] * len(mask)
    if any(adapters) and shards.is_sharded(model):
        raise Unsupported("ranks with other `adapter_names` would run other rounds")
    if len(adapters) != len(mask):
        raise Unsupported("`adapter_names` does not have one name for each row")
    return Options(
        ids=ids.long().repeat_interleave(copies, dim=0),
        prompts=[prompt for prompt in prompts for _ in range(copies)],
        embedded=embedded,
        adapters=adapters,
        new_tokens=max(1, criteria.max_length - width),
        sampling=sampling,
        criteria=criteria,
        stop_tokens=frozenset(token for tokens in stops for token in tokens.flatten().tolist()),
        pad_token=None if config._pad_token_tensor is None else int(config._pad_token_tensor),
        streamer=streamer,
    )


def read_stepped(
    model: hf.PreTrainedModel,
    inputs: torch.Tensor | None = None,
    generation_config: hf.GenerationConfig | None = None,
    **kwargs: object,
) -> Stepped:
    """For a call in which stock chooses the tokens, from the engine's logits. Raises `Unsupported`."""
    if per_row.adapter_names(model):
        raise Unsupported("the engine takes `adapter_names` only where it chooses the tokens itself")
    kwargs = {name: value for name, value in kwargs.items() if name not in _FOR_THE_HOST}
    config, unused = model._prepare_generation_config(generation_config, **kwargs)
    ids, _, prompts = _read_prompts(model, inputs, config, unused, _KNOWN | _ON_THE_HOST, _STEPPED_MODES)
    new_tokens = config.max_new_tokens or max(1, (config.max_length or 0) - ids.size(1))
    copies = max(config.num_beams, config.num_return_sequences)
    return Stepped(len(ids) * copies, max(map(len, prompts)), new_tokens)


def _read_prompts(
    model: hf.PreTrainedModel,
    inputs: torch.Tensor | None,
    config: hf.GenerationConfig,
    unused: dict[str, Any],
    known: frozenset[str],
    modes: tuple[GenerationMode, ...],
) -> tuple[torch.Tensor, torch.Tensor, list[tuple[int, ...]]]:
    """The ids, the mask and the unpadded prompts of a call that uses only `known` options and `modes`."""
    ids = unused.pop("input_ids", None) if inputs is None else inputs
    mask = unused.pop("attention_mask", None)
    _check_arguments(unused)
    _check_config(config, known, modes)
    if not isinstance(ids, torch.Tensor) or ids.ndim != 2 or not ids.numel() or ids.is_floating_point():
        raise Unsupported("the input is not a batch of token ids")
    model._prepare_special_tokens(config, mask is not None, device="cpu", batch_size=len(ids))
    if mask is None:
        mask = model._prepare_attention_mask_for_generation(ids, config, {})
    return ids, mask, unpadded(ids, mask, model.get_input_embeddings().weight.shape[0])


def _check_arguments(unused: dict[str, object]) -> None:
    for name, value in unused.items():
        is_empty = value is None or (isinstance(value, list) and not value)
        if not is_empty and not (name == "synced_gpus" and value is False):
            raise Unsupported(f"the engine lacks the argument `{name}`")


def _check_config(config: hf.GenerationConfig, known: frozenset[str], modes: tuple[GenerationMode, ...]) -> None:
    """Options are let in by name, so one that a later release adds is never ignored."""
    defaults = config._get_default_generation_params()
    for name in (name for name in vars(hf.GenerationConfig()) if name not in known and not name.startswith("_")):
        value = getattr(config, name, None)
        if value is not None and value is not False and value != defaults.get(name):
            raise Unsupported(f"the engine lacks the option `{name}`")
    if config.cache_implementation not in _EXACT_CACHES:
        raise Unsupported(f"the engine lacks the `{config.cache_implementation}` cache")
    if (mode := config.get_generation_mode()) not in modes:
        raise Unsupported(f"the engine lacks the mode `{mode.value}`")


def unpadded(ids: torch.Tensor, mask: torch.Tensor, vocabulary: int) -> list[tuple[int, ...]]:
    if mask.shape != ids.shape:
        raise Unsupported("the attention mask has another shape than the ids")
    real = mask != 0
    if not real[:, -1].all() or (real[:, :-1] & ~real[:, 1:]).any():
        raise Unsupported("the prompts are not padded on the left")
    if (outside := ids[real & ((ids < 0) | (ids >= vocabulary))]).numel():
        raise ValueError(
            f"The prompt holds the token id {int(outside[0])}, but the model has {vocabulary} embeddings. "
            "Use the model's own tokenizer, or call `resize_token_embeddings`."
        )
    return [tuple(row[-length:]) for row, length in zip(ids.tolist(), real.sum(1).tolist(), strict=True)]


def _sampling(processors: hf.LogitsProcessorList, samples: bool, width: int) -> Sampling:
    """`sampler.choose` applies these in stock's order."""
    found: dict[str, Any] = {"temperature": 1.0 if samples else None}
    for processor in processors:
        match processor:
            case hf.TemperatureLogitsWarper(temperature=value):
                found["temperature"] = value
            case hf.TopKLogitsWarper(top_k=value):
                found["top_k"] = value
            case hf.TopPLogitsWarper(top_p=value):
                found["top_p"] = value
            case hf.MinPLogitsWarper(min_p=value):
                found["min_p"] = value
            case hf.RepetitionPenaltyLogitsProcessor(penalty=value):
                found["repetition_penalty"] = value
            case hf.SuppressTokensLogitsProcessor(suppress_tokens=tokens):
                found["suppressed"] = tuple(tokens.tolist())
            case hf.MinLengthLogitsProcessor(min_length=length, eos_token_id=tokens):
                found |= {"delayed": tuple(tokens.tolist()), "delay": length - width}
            case hf.MinNewTokensLengthLogitsProcessor(min_new_tokens=length, eos_token_id=tokens):
                found |= {"delayed": tuple(tokens.tolist()), "delay": length}
            case _:
                raise Unsupported(f"the engine lacks {type(processor).__name__}")
    return Sampling(**found)
