"""A model's side of the boundary."""

from collections.abc import Callable
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import nn
from transformers import PreTrainedModel

from neuron_hf.backend.transfer import fetch, upload
from neuron_hf.distributed import barriers, context_parallel, fsdp, host_group
from neuron_hf.distributed.local_modules import local_module
from neuron_hf.model import shards, traceable_adapters, wrappers
from neuron_hf.model.architecture import Architecture, examine
from neuron_hf.model.inspection import Unsupported
from neuron_hf.model.precision import compute_dtype
from neuron_hf.model.structure import Logits
from neuron_hf.shapes.plan import Plan
from neuron_hf.training import arithmetic, backbone, keeping, layout
from neuron_hf.training.backbone import Backbone, is_noisy
from neuron_hf.training.head.blocks import Projection, Transform, upload_tiles
from neuron_hf.training.head.log_probs import score_states
from neuron_hf.training.head.split import Split
from neuron_hf.training.passes import Dealer, Sequences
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
    pieces: tuple[torch.Tensor, ...]  # [slots, width] on the device
    slot_of: torch.Tensor  # [batch, length] on the host
    router_logits: list[tuple[torch.Tensor, ...]]  # the pieces of each layer
    balancing_loss: Callable[[], torch.Tensor]

    def at(self, positions: torch.Tensor) -> States:
        return States(self.pieces, self.slot_of[positions])


class Scorer:
    """Scores host batches on the shapes of `plan`. A call that it cannot lay out raises `Unsupported` at once."""

    def __init__(self, model: PreTrainedModel, plan: Plan | None = None, outermost: nn.Module | None = None) -> None:
        """`outermost` is the model with its adapter, which may be FSDP2's root."""
        self.model = model
        self.outermost = outermost or model
        # A reference and its model take the same route, or rounding would break the ties between them at the start.
        self.counterpart: nn.Module | None = None
        self.plan = plan or Plan()
        self._dealer = Dealer()

    @cached_property
    def architecture(self) -> Architecture:
        """As of the latest call, since each inspects the model anew."""
        return examine(self.model, self.outermost)

    @cached_property
    def _room(self) -> int:
        return keeping.room(self.outermost, self.architecture.layers[-1])

    @property
    def is_sharded(self) -> bool:
        is_split = shards.tp_size(self.model) > 1
        return host_group.is_distributed() and (is_split or fsdp.root_of(self.outermost) is not None)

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
        hidden = self.hidden(batch, needed, with_balancing_loss, only_own=True)
        if context := context_parallel.group_of(self.model):
            needed = needed & (hidden.slot_of != layout.PADDING)
            labelled = needed[:, : targets.size(1)]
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
        if context:
            results = {name: context.summed(values) for name, values in results.items()}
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
        self,
        batch: Batch,
        needed: torch.Tensor | None,
        with_routers: bool = False,
        plan: Plan | None = None,
        only_own: bool = False,
    ) -> Hidden:
        """The backbone's output for at least the positions that are `needed`: with None, also for masked ones.

        Under context parallelism, `only_own` leaves out the positions that other ranks have computed.
        """
        plan, is_sharded = plan or self.plan, self.is_sharded
        try:
            self.architecture = examine(self.model, self.outermost)
            if self.counterpart is not None:
                examine(wrappers.core(self.counterpart), wrappers.uncompiled(self.counterpart))
            is_masked = needed is None and batch.attention_mask is not None
            if with_routers and self.architecture.structure.router is None:
                raise Unsupported("its routers' logits are asked for, and it does not say which modules give them")
            spans = self._sequences(batch, needed, with_routers)
            ids, depths = batch.input_ids.numpy(), layout.depths(spans, batch.input_ids.shape)
            is_computed = np.zeros(ids.shape, bool)
            for span in spans:
                span.of(is_computed)[:] = True
            if np.isin(ids[is_computed], self.architecture.structure.placeholders).any():
                raise Unsupported("its text holds the token of an image or a sound")
            if needed is not None and (needed.numpy() & ~is_computed).any():
                raise Unsupported("a label follows a masked position")
        except Unsupported:
            self.decline()
            raise
        architecture = self.architecture
        positions = depths if batch.position_ids is None else batch.position_ids.expand(ids.shape).numpy()
        self._check_range(ids[is_computed], positions[is_computed])
        traceable_adapters.draw_as_stock(architecture.backbone)
        keys = None if is_masked or is_noisy(architecture) else (positions.astype(np.int64) << 32) + ids
        unmasked = batch.attention_mask.expand(ids.shape).numpy() if is_masked else None  # type: ignore[union-attr]
        sequences = Sequences(spans, ids.shape, keys, architecture.structure.windows, unmasked)

        if torch.is_grad_enabled():
            keeping.allow(self._room)
        ranks = barriers.agree(architecture, ids, sequences.longest, keeping.left()) if is_sharded else None
        adapters = wrappers.adapters_in_use(architecture.layers[0])
        variant = torch.is_grad_enabled(), self.model.training, adapters, with_routers
        passes = self._dealer.passes(sequences, plan, variant, architecture.prefers_eager, ranks)
        run = Backbone(architecture, passes, plan, is_sharded, context := context_parallel.group_of(self.model))
        if ranks is not None:
            run.lease.limit_to(ranks.memory)
        root = fsdp.root_of(self.outermost) if is_sharded else None
        layers_a_program = 1 if root else plan.layers_a_program
        left = fsdp.through(root, lambda: run.run(ids, positions, layers_a_program, with_routers))
        arithmetic.note_layers(architecture, passes, depths, run.recomputed)

        slot_of, pieces = np.full(ids.size, layout.PADDING), left.hidden
        for index, own in enumerate(each.placed.slot_of for each in passes):
            slot_of = np.where(own == layout.PADDING, slot_of, run.pieces.slots(index)[own])
        if context and only_own:
            piece, rank, slot = np.unravel_index(slot_of.clip(0), (len(pieces), run.pieces.ranks, run.pieces.size))
            is_own = (rank == context.rank) & (slot_of != layout.PADDING)
            slot_of = np.where(is_own, piece * run.pieces.size + slot, layout.PADDING)
        elif context:
            pieces = tuple(map(context.peers.gathered, pieces))

        def balancing_loss() -> torch.Tensor:
            if not left.router_logits:
                return torch.zeros(())
            top_k = architecture.config.num_experts_per_tok
            counts = run.pieces.on_host([each.placed.uses for each in passes]).flatten()
            if len(left.hidden) == 1 and not plan.is_open:
                return fetch([backbone.compiled_balancing_loss(left.router_logits[0], top_k, upload(counts))])[0][0]
            return backbone.balancing_loss(torch.cat(fetch(left.router_logits), 1), top_k, counts)[0]

        routers = list(zip(*(piece.unbind() for piece in left.router_logits), strict=True))
        return Hidden(pieces, torch.from_numpy(slot_of).view(ids.shape), routers, balancing_loss)

    def decline(self) -> None:
        """The ranks of a sharded model must all pack a call, or none. This one cannot."""
        if self.is_sharded:
            barriers.decline()

    def _sequences(self, batch: Batch, needed: torch.Tensor | None, all_real_tokens: bool) -> list[layout.Span]:
        if any(tensor is not None and (tensor.ndim != 2 or tensor.is_floating_point()) for tensor in batch):
            raise Unsupported("the mask or the positions are not a matrix of integers")
        shape = batch.input_ids.shape
        if any(x is not None and (x.size(1) != shape[1] or len(x) not in (1, shape[0])) for x in batch):
            raise Unsupported("the mask or the positions are not as wide as the tokens")
        mask, positions = (None if x is None else x.expand(shape).numpy() for x in batch[1:])
        if needed is None and mask is not None:
            window = min(window or shape[1] for window in self.architecture.structure.windows)
            if self.architecture.prefers_eager and layout.has_blind_padding(mask, window):
                raise Unsupported("in eager attention, padding that sees no token attends to every position")
            return [layout.Span(row, 0, shape[1]) for row in range(shape[0])]
        spans = layout.find_sequences(mask, positions, shape)
        if needed is None or all_real_tokens:
            return spans
        return [span for span in spans if needed[span.row, span.start : span.stop].any()]

    def _check_range(self, ids: np.ndarray, positions: np.ndarray) -> None:
        """The device would report a bad index late, and without saying which."""
        size = len(self.model.get_input_embeddings().weight)
        if len(wrong := ids[(ids < 0) | (ids >= size)]):
            raise ValueError(
                f"The token id {wrong[0]} is outside the model's vocabulary of {size}. Use the model's own tokenizer, "
                "and call `resize_token_embeddings` after adding tokens."
            )
        if (limit := self.architecture.structure.positions) and (positions >= limit).any():
            raise ValueError(
                f"A sequence of {positions.max() + 1} tokens exceeds the model's {limit} positions. Lower `max_length`."
            )
