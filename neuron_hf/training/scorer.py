"""A model's side of the boundary."""

from collections.abc import Callable
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from torch.autograd.function import FunctionCtx
from transformers import PreTrainedModel

from neuron_hf.backend.transfer import fetch
from neuron_hf.distributed import barriers, fsdp, host_group
from neuron_hf.distributed.local_modules import local_module
from neuron_hf.distributed.tensor_parallel import common_need
from neuron_hf.model import shards, traceable_adapters, wrappers
from neuron_hf.model.architecture import Architecture, examine
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.precision import compute_dtype
from neuron_hf.model.structure import Logits
from neuron_hf.shapes.plan import Plan
from neuron_hf.shapes.shape import Shape
from neuron_hf.training import backbone, layout
from neuron_hf.training.backbone import BackbonePass, is_noisy
from neuron_hf.training.head.blocks import Projection, Transform, upload_tiles
from neuron_hf.training.head.log_probs import score_states
from neuron_hf.training.head.split import Split
from neuron_hf.training.states import States, by_piece, prepare_sums

IGNORED = -100
ROWS_A_SCALAR_TILE = 128


class Batch(NamedTuple):
    """[batch, length] on the host, padded on either side or packed."""

    input_ids: torch.Tensor
    attention_mask: torch.Tensor | None = None
    position_ids: torch.Tensor | None = None

    def numbered(self) -> "Batch":
        """As a stock forward numbers it, from the first column. Otherwise each sequence counts from its own start."""
        columns = torch.arange(self.input_ids.size(-1))[None]
        return self._replace(position_ids=columns) if self.position_ids is None else self


class HeadOptions(NamedTuple):
    temperature: float = 1.0
    in_fp32: bool = False
    outputs: tuple[str, ...] = ()
    logits: Logits | None = None  # if the caller scales or caps them in its own way


class Hidden(NamedTuple):
    pieces: tuple[torch.Tensor, ...]  # [slots, width] on the device, one for each pass
    slot_of: torch.Tensor  # [batch, length] on the host
    router_logits: list[tuple[torch.Tensor, ...]]  # the pieces of each layer
    balancing_loss: Callable[[], torch.Tensor]

    def at(self, positions: torch.Tensor) -> States:
        return States(self.pieces, self.slot_of[positions])


class Usage(NamedTuple):
    tokens: int = 0  # real tokens that were asked for
    filled_slots: int = 0  # fewer where a prefix is shared
    slots: int = 0


class Scorer:
    """Scores host batches on the shapes of `plan`. A call that it cannot lay out raises `Unsupported` at once."""

    def __init__(self, model: PreTrainedModel, plan: Plan | None = None, outermost: nn.Module | None = None) -> None:
        """`outermost` is the model with its adapter, which may be FSDP2's root."""
        self.model = model
        self.outermost = outermost or model
        # A reference and its model take the same route, or rounding would break the ties between them at the start.
        self.counterpart: nn.Module | None = None
        self._tp_size = shards.tp_size(model)
        self._seen: set[tuple[object, ...]] = set()
        self.plan = plan or Plan()
        self.usage = Usage()

    @cached_property
    def architecture(self) -> Architecture:
        """As of the latest call, since each inspects the model anew."""
        return examine(self.model, self.outermost)

    @property
    def is_sharded(self) -> bool:
        return host_group.is_distributed() and (self._tp_size > 1 or fsdp.root_of(self.outermost) is not None)

    def head(self, transform: Transform) -> tuple[Projection, Split]:
        """To be called after `hidden`, for which FSDP2 gathers the head too."""
        head = self.model.get_output_embeddings()
        bias = None if head.bias is None else shards.local(head.bias)
        return Projection(shards.local(head.weight), bias, transform), Split.of(head.weight)

    def token_scores(
        self,
        batch: Batch,
        targets: torch.Tensor,
        options: HeadOptions,
        with_balancing_loss: bool = False,
        support_ids: torch.Tensor | None = None,
        score_ids: torch.Tensor | None = None,
    ) -> dict[str, torch.Tensor]:
        """`targets[b, t]` is the token to score after position t. Results have its shape, and 0 where it is IGNORED."""
        labelled = targets != IGNORED
        needed = torch.nn.functional.pad(labelled, (0, batch.input_ids.size(1) - targets.size(1)))
        hidden = self.hidden(batch, needed, with_balancing_loss)
        dtype = torch.float32 if options.in_fp32 else compute_dtype(hidden.pieces[0].dtype)
        transform = Transform(dtype, *(options.logits or self.architecture.structure.logits), options.temperature)
        projection, split = self.head(transform)
        if self.plan.is_open:
            prepare_sums(*projection[:2])
        scores = score_states(
            hidden.at(needed),
            targets[labelled],
            projection,
            self.plan.tile,
            options.outputs,
            None if support_ids is None else support_ids[labelled],
            None if score_ids is None else score_ids[labelled],
            split,
        )
        results = {
            name: values.new_zeros(*labelled.shape, *values.shape[1:]).index_put((labelled,), values)
            for name, values in scores.items()
        }
        if with_balancing_loss:
            results["aux_loss"] = hidden.balancing_loss()
        return results

    def row_scores(self, batch: Batch) -> torch.Tensor:
        """[batch, labels] from a sequence classifier, which reads each row's last token that is not the pad token."""
        ids, pad = batch.input_ids, self.model.config.pad_token_id
        last = (torch.arange(ids.size(1)) * (ids != pad)).argmax(1)
        needed = torch.arange(ids.size(1)) == last[:, None]
        hidden = self.hidden(batch, needed)
        score = local_module(self.model.score) if shards.is_sharded(self.model.score) else self.model.score

        def work(positions: torch.Tensor, narrowed: list[States]) -> list[torch.Tensor]:
            (piece,), tiles = narrowed[0].pieces, upload_tiles(narrowed[0].slots, ROWS_A_SCALAR_TILE)
            return [torch.cat(fetch([score(piece.index_select(0, slots)) for slots in tiles]))[: len(positions)]]

        return by_piece([hidden.at(needed)], work)[0]

    def hidden(
        self, batch: Batch, needed: torch.Tensor | None, with_routers: bool = False, plan: Plan | None = None
    ) -> Hidden:
        """The backbone's output for at least the positions that are `needed`: with None, also for masked ones."""
        plan, is_sharded = plan or self.plan, self.is_sharded
        try:
            self.architecture = examine(self.model, self.outermost)
            if self.counterpart is not None:
                examine(wrappers.core(self.counterpart), wrappers.uncompiled(self.counterpart))
            is_masked = needed is None and batch.attention_mask is not None
            if with_routers and self.architecture.structure.router is None:
                raise Unsupported("its routers' logits are asked for, and it does not say which modules give them")
            spans = self._sequences(batch, needed, with_routers)
            pack = partial(self._pack, batch, shares=not (is_masked or is_noisy(self.architecture)))
            whole = pack(spans)
            if np.isin(whole.ids, self.architecture.structure.placeholders).any():
                raise Unsupported("its text holds the token of an image or a sound")
            if needed is not None and (whole.slot_of[needed.numpy()] == layout.PADDING).any():
                raise Unsupported("a label follows a masked position")
        except Unsupported:
            self.decline()
            raise
        self._check_range(whole)
        traceable_adapters.draw_as_stock(self.architecture.backbone)
        lengths = [len(slots) for slots in whole.sequences] or [1]
        shape = plan.choose(*common_need(len(whole.ids), lengths, self._tp_size))
        parts = [whole] if shape.holds(len(whole.ids), lengths) else [*map(pack, layout.deal(spans, shape))]
        count = self._passes(len(parts), shape, plan, batch, is_masked)
        parts += [pack([])] * (count - len(parts))

        slot_of, passes, uses = torch.full(whole.slot_of.shape, layout.PADDING), [], []
        for index, packed in enumerate(parts):
            own, placed = torch.from_numpy(packed.slot_of), layout.place(packed, shape)
            slot_of = torch.where(own == layout.PADDING, slot_of, own + index * shape.tokens)
            unmasked = None
            if is_masked:
                unmasked = torch.zeros(shape.tokens, dtype=torch.bool)
                unmasked[own[(own != layout.PADDING) & (batch.attention_mask != 0)]] = True
            # An empty pass must draw no seeds, or a resumed run would drop other values.
            with torch.random.fork_rng(devices=[], enabled=index > 0 and not packed.sequences):
                passes.append(BackbonePass(self.architecture, placed, shape, slot_of.size(1), is_sharded, unmasked))
            uses.append(torch.from_numpy(placed.uses))
            added = (int(placed.uses.sum()), len(packed.ids), shape.tokens)
            self.usage = Usage(*(total + more for total, more in zip(self.usage, added, strict=True)))
        root = fsdp.root_of(self.outermost) if is_sharded else None
        pieces = fsdp.through(root, lambda: tuple(each.hidden_states() for each in passes))
        routers = list(zip(*(each.router_logits for each in passes), strict=True))

        def balancing_loss() -> torch.Tensor:
            if not routers:
                return torch.zeros(())
            if count == 1 and not plan.is_open:
                return fetch([passes[0].balancing_loss()])[0][0]
            flat = fetch([piece for layer in routers for piece in layer])  # the loss is no sum over passes
            joined = tuple(torch.cat(flat[start : start + count]) for start in range(0, len(flat), count))
            return backbone.balancing_loss(joined, self.architecture.config.num_experts_per_tok, torch.cat(uses))[0]

        pieces = pieces if count == 1 else _Together.apply(*pieces)
        return Hidden(pieces, slot_of, routers, balancing_loss)

    def decline(self) -> None:
        """The ranks of a sharded model must all pack a call, or none. This one cannot."""
        if self.is_sharded:
            common_need(0, [], self._tp_size)
            barriers.agree(0, True, (), self._tp_size)

    def _passes(self, count: int, shape: Shape, plan: Plan, batch: Batch, is_masked: bool) -> int:
        """How many this call takes. Some may be empty."""
        adapters = wrappers.adapters_in_use(self.architecture.layers[0])
        programs = (shape, torch.is_grad_enabled(), self.model.training, is_masked, adapters)
        is_new = programs not in self._seen
        self._seen.add(programs)
        if is_new and plan.is_open and torch.is_grad_enabled():
            count = max(count, 2)  # the sums of gradients over passes compile now, and not at the first large batch
        if self.is_sharded and not (count := barriers.agree(count, is_new, (batch.input_ids.numpy(),), self._tp_size)):
            raise Unsupported("another rank cannot pack its call")
        return count

    def _sequences(self, batch: Batch, needed: torch.Tensor | None, all_real_tokens: bool) -> list[layout.Span]:
        if any(tensor is not None and (tensor.ndim != 2 or tensor.is_floating_point()) for tensor in batch):
            raise Unsupported("the mask or the positions are not a matrix of integers")
        shape = batch.input_ids.shape
        if any(x is not None and (x.size(1) != shape[1] or len(x) not in (1, shape[0])) for x in batch):
            raise Unsupported("the mask or the positions are not as wide as the tokens")
        mask, positions = (None if x is None else x.expand(shape).numpy() for x in batch[1:])
        if needed is None and mask is not None:
            window = min(layer.window or shape[1] for layer in self.architecture.structure.attention)
            if self.architecture.prefers_eager and layout.has_blind_padding(mask, window):
                raise Unsupported("in eager attention, padding that sees no token attends to every position")
            return [layout.Span(row, 0, shape[1]) for row in range(shape[0])]
        spans = layout.find_sequences(mask, positions, shape)
        if needed is None or all_real_tokens:
            return spans
        return [span for span in spans if needed[span.row, span.start : span.stop].any()]

    def _pack(self, batch: Batch, spans: list[layout.Span], shares: bool) -> layout.Packed:
        positions = None if batch.position_ids is None else batch.position_ids.expand_as(batch.input_ids).numpy()
        return layout.pack(batch.input_ids.numpy(), positions, spans, shares)

    def _check_range(self, packed: layout.Packed) -> None:
        """The device would report a bad index late, and without saying which."""
        size = len(self.model.get_input_embeddings().weight)
        if len(wrong := packed.ids[(packed.ids < 0) | (packed.ids >= size)]):
            raise ValueError(
                f"The token id {wrong[0]} is outside the model's vocabulary of {size}. Use the model's own tokenizer, "
                "and call `resize_token_embeddings` after adding tokens."
            )
        if (limit := self.architecture.structure.positions) and (packed.positions >= limit).any():
            raise ValueError(
                f"A sequence of {packed.positions.max() + 1} tokens exceeds the model's {limit} positions. "
                "Lower `max_length`."
            )


class _Together(torch.autograd.Function):
    """A gradient for one pass starts the backward of all, whose collectives the other ranks wait for."""

    @staticmethod
    def forward(ctx: FunctionCtx, *pieces: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple(piece.view_as(piece) for piece in pieces)

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return gradients
