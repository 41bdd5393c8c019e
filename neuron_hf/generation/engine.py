"""The engine of one model: it keeps the plan, warms it up, and runs rounds of schedule, decode and record."""

import copy
import functools
import sys
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from transformers import GenerationConfig, PreTrainedModel

from neuron_hf import backend, log
from neuron_hf.backend import DEVICE
from neuron_hf.distributed import barriers, data_ranks, host_group, tensor_parallel
from neuron_hf.generation.gathering import Gathered
from neuron_hf.generation.options import Options, Stepped, read_options, read_stepped
from neuron_hf.generation.plan import MOST_SLOTS, Need, Plan, make_plan, with_headroom
from neuron_hf.generation.replica import check_replicable
from neuron_hf.generation.runner import Runner, Settings, cache_bytes, own_modes
from neuron_hf.generation.sampler import Sampling
from neuron_hf.generation.scheduler import Request, Scheduler
from neuron_hf.generation.transcript import Transcript
from neuron_hf.model import inspection, noise, shards
from neuron_hf.model.architecture import Architecture, examine
from neuron_hf.model.inspection import Unsupported
from neuron_hf.shapes import warm_up
from neuron_hf.shapes.shape import MULTIPLE
from neuron_hf.training import arithmetic

_CACHE_SHARE = 0.25  # of the device's memory; the rest is for weights, gradients and optimizer states
_HORIZON = 512  # new tokens that an unprepared call is given room for at first; many ask for far more than they use
_RANK_STRIDE = 0x9E3779B1  # odd, so no two ranks share a seed
_engines: "weakref.WeakKeyDictionary[PreTrainedModel, Engine]" = weakref.WeakKeyDictionary()


@dataclass
class Usage:
    """Totals over an engine's rounds, warm-up aside."""

    tokens: int = 0
    steps: int = 0
    slot_steps: int = 0


def engine_for(model: PreTrainedModel) -> "Engine":
    """`model` is a Transformers causal LM, from under any PEFT or distributed wrapper. Raises `Unsupported`."""
    architecture = _examined(model)
    engine = _engines[model] = _engines.get(model) or Engine(model)
    engine.architecture = architecture
    return engine


class Engine:
    """It holds no tensor between rounds."""

    architecture: Architecture  # as of the latest `engine_for`

    def __init__(self, model: PreTrainedModel) -> None:
        self._model: Callable[[], PreTrainedModel] = weakref.ref(model)
        self.plan: Plan | None = None
        self.usage = Usage()
        self._need: Need | None = None  # for which the plan was made
        self._rounds = 1
        self._dtype: torch.dtype | None = None  # set by `prepare`, which also fixes the rows
        self._warm: set[tuple[object, ...]] = set()
        self._gathered: Gathered | None = None

    @property
    def model(self) -> PreTrainedModel:
        """Inside `gathered`, a sharded model's copy."""
        return self._gathered.model if self._gathered else self._model()

    def prepare(
        self,
        generation_config: GenerationConfig,
        *,
        rows: int,
        longest_prompt: int,
        dtype: torch.dtype,
        steps: int = 1,
        prompts: Sequence[int] = (),
        copies: int = 1,
        with_images: bool = False,
    ) -> list[Callable[[], None]]:
        """Plan for `steps` calls of `generate` with this config, and return the jobs that compile every program.

        `prompts` are usual lengths, and `copies` is how often each prompt stands among the rows of a call.
        """
        if min(rows, longest_prompt, steps) < 1:
            raise ValueError(f"rows ({rows}), longest_prompt ({longest_prompt}) and steps ({steps}) must be positive.")
        config = copy.deepcopy(generation_config)
        config.stop_strings = None  # they need the call's tokenizer, and select no program
        one_token = torch.zeros(1, 1, dtype=torch.long)
        try:
            options = read_options(
                self._model(), self.architecture, None, one_token, config, attention_mask=one_token + 1
            )
            sampling, returned, new_tokens = options.sampling, len(options.prompts), options.new_tokens
        except Unsupported:
            try:
                call = read_stepped(self._model(), one_token, config, attention_mask=one_token + 1)
                self.check_stepped(replace(call, rows=call.rows * rows, longest_prompt=longest_prompt), dtype)
            except Unsupported:
                return []
            sampling, returned, new_tokens, prompts = None, call.rows, call.new_tokens, ()  # no row can wait for pages
        self._rounds, self._dtype = steps, dtype
        settings = Settings(sampling, self._autocast(None), takes_embeddings=with_images)
        shares = sampling is not None and not noise.has_dropout(self._model())
        need = Need(
            rows * returned,
            list(prompts) or [longest_prompt],
            longest_prompt,
            new_tokens,
            copies * returned if shares else 1,
        )
        return self._warm_up_jobs(self._adopt(need, settings), settings)

    def check_stepped(self, call: Stepped, dtype: torch.dtype | None) -> None:
        """Raises `Unsupported`. Stock advances all rows together, so none can wait for a slot."""
        if shards.is_sharded(self._model()):
            raise Unsupported("its ranks would choose tokens apart")
        if call.longest_prompt + call.new_tokens > self._absolute_positions() + 1:
            raise Unsupported("the text may outgrow the model's positions")
        longest = max(
            with_headroom(call.longest_prompt + call.new_tokens), self.plan.longest_prompt if self.plan else 0
        )
        room = self._plan_for(Need(call.rows, [longest], longest, longest), self._autocast(dtype)).slots
        if call.rows > min(room, self.plan.slots if self._dtype and self.plan else MOST_SLOTS):
            raise Unsupported(f"the engine has no room for {call.rows} rows at once")

    def for_logits(self, call: Stepped, dtype: torch.dtype | None, texts: Sequence[tuple[int, ...]]) -> Runner:
        """A warm runner that holds all these texts at once, and what follows them."""
        settings, longest = Settings(None, self._autocast(dtype)), max(map(len, texts))
        left = max(1, call.new_tokens - (longest - call.longest_prompt))
        new_tokens = left if self._dtype else min(left, max(_HORIZON, call.new_tokens - left))
        plan = self._plan_holding(Need(len(texts), [longest], longest, new_tokens), settings)
        for job in self._warm_up_jobs(plan, settings):
            job()
        with own_modes(settings.autocast):
            return self._runner(plan, settings)

    @torch.inference_mode(False)  # the runner leaves that mode, and writes to the transcript from there
    def generate(self, options: Options, dtype: torch.dtype | None = None) -> torch.Tensor:
        """The prompts and their completions, on the host, as stock `generate` lays them out."""
        positions = self._absolute_positions()
        limits = [min(options.new_tokens, positions - len(prompt) + 1) for prompt in options.prompts]
        too_long = ValueError(
            f"The model has {positions} positions, and a prompt with its completion needs more. "
            "Shorten the prompt, or lower `max_new_tokens`."
        )
        if min(limits) < 1:
            raise too_long
        rows = zip(options.prompts, limits, options.embedded, options.adapters, strict=True)
        requests = [Request(*fields) for fields in rows]
        transcript = Transcript(options, requests)
        self.run(requests, options.sampling, options.stop_tokens, dtype=dtype, after_burst=transcript.advance)
        sequences = transcript.close()
        if not transcript.complete:
            raise too_long
        return sequences

    def run(
        self,
        requests: Sequence[Request],
        sampling: Sampling,
        stop_tokens: Collection[int] = (),
        *,
        dtype: torch.dtype | None = None,
        logprobs: bool = False,
        after_burst: Callable[[], None] = lambda: None,
    ) -> None:
        """Fill in each request's tokens. `dtype` is the compute dtype, unless `prepare` has fixed one."""
        settings = Settings(sampling, self._autocast(dtype), logprobs, any(request.embedded for request in requests))
        tp_size, flops = shards.tp_size(self._model()), backend.counters().flops or 0
        barriers.agree_on_prompts([(request.prompt, request.limit) for request in requests], tp_size)
        if sampling.temperature is not None:
            for request, seed in zip(requests, _seeds(len(requests), tp_size), strict=True):
                request.seed = seed
        if self._gathered is None and tensor_parallel.has_sibling_groups(tp_size):  # so all ranks are here
            needs = host_group.gather_objects(self._need_of(requests, sys.maxsize))
            self._plan_holding(functools.reduce(_joined, needs), settings)
        with self.gathered(settings.autocast):
            # Requests that outgrow the cache go on under a larger plan, with what they have written as their prompt.
            while unfinished := [request for request in requests if not request.finished]:
                is_cached = any(request.embedded and request.embedded.cached for request in unfinished)  # only once
                need = self._need_of(unfinished, sys.maxsize if self._dtype or is_cached else _HORIZON)
                settings = settings._replace(adapter=unfinished[0].adapter, takes_cached=is_cached)
                unfinished = [request for request in unfinished if request.adapter == settings.adapter]
                plan = self._plan_holding(need, settings)
                for job in self._warm_up_jobs(plan, settings):
                    job()
                with own_modes(settings.autocast):
                    runner = self._runner(plan, settings)
                    scheduler = Scheduler(runner.pages, unfinished, stop_tokens, shares=not runner.drops_out)
                    while self._burst(scheduler, runner):
                        after_burst()
                del runner  # its cache, before the next is allocated
        self.usage.tokens += sum(len(request.tokens) for request in requests)
        arithmetic.totals[arithmetic.GENERATION] += (backend.counters().flops or 0) - flops

    def _burst(self, scheduler: Scheduler, runner: Runner) -> bool:
        scheduler.admit()
        if not scheduler.running:
            return False
        runner.load(scheduler.slots)
        scheduler.narrow()
        steps, level = scheduler.next_burst()
        scheduler.record(*runner.decode(scheduler.slots, steps, level))
        self.usage.steps += steps
        self.usage.slot_steps += steps * len(scheduler.slots)
        return True

    def _need_of(self, requests: Sequence[Request], horizon: int) -> Need:
        """For at most `horizon` more tokens each, or as many again as each has."""
        drops_out = inspection.drops_out(self._model())
        copies = Counter(each if drops_out else (each.content, each.adapter) for each in requests)
        new_tokens = max(min(each.remaining, max(horizon, len(each.tokens))) for each in requests)
        lengths = [each.position + 1 for each in requests]
        return Need(len(requests), lengths, max(lengths), new_tokens, min(copies.values()))

    def _plan_holding(self, need: Need, settings: Settings) -> Plan:
        plan, before = self.plan, self._need
        if plan and before:
            groups = -(-min(need.rows, plan.slots) // min(need.readers, plan.readers))
            pages = groups * -(-sum(need.prompts) // len(need.prompts) // plan.prompt_page)
            # Where the caller chooses the tokens, no row can wait for pages.
            is_crowded = pages > plan.prompt_pages * (
                1 if settings.sampling is None else sys.maxsize if self._dtype else 2
            )
            is_crowded |= settings.sampling is None and plan.readers > 1
            holds = need.longest_prompt <= plan.longest_prompt and need.new_tokens <= plan.new_tokens
            if holds and not is_crowded and (self._dtype or min(need.rows, MOST_SLOTS) <= before.rows):
                return plan
        longest, new_tokens = (max(MULTIPLE, with_headroom(size)) for size in (need.longest_prompt, need.new_tokens))
        usual = max(MULTIPLE, with_headroom(sum(need.prompts) // len(need.prompts)))
        rows = before.rows if self._dtype and before else min(MOST_SLOTS, with_headroom(need.rows))
        need = Need(rows, [usual], longest, new_tokens, need.readers)
        log.announce(f"compiling generation for {self._adopt(_joined(before or need, need), settings)}")
        assert self.plan is not None
        return self.plan

    def _adopt(self, need: Need, settings: Settings) -> Plan:
        self._need, self.plan = need, self._plan_for(need, settings.autocast)
        return self.plan

    def _plan_for(self, need: Need, autocast: torch.dtype | None) -> Plan:
        room = _CACHE_SHARE * _memory()
        return make_plan(need, self._rounds, lambda plan: cache_bytes(self.architecture, autocast, plan) <= room)

    def _warm_up_jobs(self, plan: Plan, settings: Settings) -> list[Callable[[], None]]:
        """One job for each shape that has not run yet. A width of 0 is prefill, of so many tokens."""
        sampling = settings.sampling

        def key(width: int, size: int) -> tuple[object, ...]:
            program = (
                settings._replace(sampling=None, takes_cached=settings.takes_cached and not width),
                sampling and sampling.program,
            )
            return plan, program, inspection.drops_out(self._model()), width, size

        def job(width: int, size: int) -> None:
            if (sampling and sampling.temperature is not None) or inspection.drops_out(self._model()):
                noise.self_test()
            with warm_up.generators_kept(), self.gathered(settings.autocast), own_modes(settings.autocast):
                runner, slots = self._runner(plan, settings), [None] * width
                runner.is_compiling = True
                if not width:
                    runner.pages.attach(0, None, 1)
                    runner.load([Request((0, 0), 1)], shortest_pass=size)
                    runner.mark_seen([Request((0,), 1)])
                    runner.copy({})
                elif sampling is None:
                    runner.logits(slots, size)
                else:
                    runner.decode(slots, 1, size)
            self._warm.add(key(width, size))

        shapes = [(0, length) for length in plan.prefills]
        shapes += [
            (width, level) for width in (plan.widths if sampling else [plan.slots]) for level in plan.levels_of(width)
        ]
        return [functools.partial(job, *shape) for shape in shapes if key(*shape) not in self._warm]

    @contextmanager
    def gathered(self, dtype: torch.dtype | None = None) -> Iterator[None]:
        """All ranks of a sharded model enter it. Inside, each generates as often as it likes."""
        model = self._model()
        if self._gathered is not None or not (host_group.is_distributed() and shards.is_sharded(model)):
            yield
            return
        barriers.compile_barrier()
        with torch.inference_mode(False), torch.no_grad():
            self._gathered = Gathered(model, self.architecture, self._autocast(dtype), _memory())
        try:
            yield
            self._gathered.close()
        finally:
            self._gathered = None

    def _runner(self, plan: Plan, settings: Settings) -> Runner:
        return Runner(self.model, self.architecture.of(self.model), plan, settings, self._gathered)

    def _autocast(self, dtype: torch.dtype | None) -> torch.dtype | None:
        dtype = self._dtype or dtype
        return None if dtype == torch.float32 else dtype

    def _absolute_positions(self) -> int:
        return self.architecture.structure.positions or sys.maxsize


def _examined(model: PreTrainedModel) -> Architecture:
    architecture = examine(model, generates=True)
    if model.get_output_embeddings() is None:
        raise Unsupported(f"{type(model).__name__} has no language-model head")
    if any(weight.device.type != DEVICE for weight in model.parameters()):
        raise Unsupported(f"some of the model's weights are not on `{DEVICE}`")
    if architecture.ep_size > 1:
        raise Unsupported("its experts are spread over ranks")
    check_replicable(model)
    return architecture


def _memory() -> int:
    return getattr(torch, DEVICE).get_device_properties().total_memory or sys.maxsize  # 0 if it is unknown


def _joined(one: Need, other: Need) -> Need:
    """One that covers both."""
    prompts = max(one.prompts, other.prompts, key=lambda lengths: sum(lengths) / len(lengths))
    longest, new_tokens = max(one.longest_prompt, other.longest_prompt), max(one.new_tokens, other.new_tokens)
    return Need(max(one.rows, other.rows), prompts, longest, new_tokens, min(one.readers, other.readers))


def _seeds(count: int, tp_size: int) -> list[tuple[int, int]]:
    """Ranks draw differently even where a script has seeded them alike, and tensor-parallel ranks draw alike."""
    offset = _RANK_STRIDE * (dist.get_rank() if dist.is_initialized() else 0)
    seeds = [((first + offset) % noise.SEED_RANGE, second) for first, second in noise.draw_seeds(count).tolist()]
    return data_ranks.from_first_tp_rank(seeds, tp_size)
