"""What discovery finds out about a class of model with one config."""

from dataclasses import dataclass
from typing import NamedTuple

from transformers import PreTrainedConfig

from neuron_hf.model.recurrence import State

# The packed layout asks these of a backbone.
REQUESTS = {"use_cache": False, "output_attentions": False, "output_hidden_states": False, "return_dict": True}


def of_first_layer(config: PreTrainedConfig) -> PreTrainedConfig:
    """A config whose layers differ in a size refuses to give that size for the whole model."""
    text = config.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


class Attention(NamedTuple):
    window: int | None  # how many tokens a token sees, itself included
    heads: int
    key_heads: int
    key_size: int
    value_size: int


class Logits(NamedTuple):
    """What a model does to the output of its LM head."""

    scale: float = 1.0
    softcap: float | None = None


class Router(NamedTuple):
    cls: type
    output: int  # the place of the logits among its outputs


@dataclass(frozen=True)
class Structure:
    decoder: str  # the path of the text model from the base model; empty where they are the same
    layers: str  # this and the next are paths from the decoder
    tail: tuple[str, ...]  # what the last layer's output goes through, such as a norm
    classes: tuple[frozenset[type], ...]  # Transformers' own in each layer
    attention: tuple[Attention | None, ...]
    states: tuple[State | None, ...]  # of the recurrent layers
    logits: Logits
    scales: dict[str, float]  # those that the model copies from its config when it is built
    placeholders: tuple[int, ...]  # tokens that stand for images or sound, which a composite model may treat apart
    router: Router | None
    positions: int | None  # how many there are, if they are rows of a table
    output_class: type  # of the base model

    @property
    def windows(self) -> list[int | None]:
        return [attention and attention.window for attention in self.attention]

    def groups(self, size: int) -> list[slice]:
        """Neighbouring layers that run as one program: about `size` of them, cut so that few groups differ."""
        kinds = list(zip(self.classes, self.attention, strict=True))

        def cut(step: int) -> list[slice]:
            return [slice(start, start + step) for start in range(0, len(kinds), step)]

        def cost(step: int) -> tuple[int, int, int]:
            return len({tuple(kinds[group]) for group in cut(step)}), abs(step - size), -step

        return cut(min(range(size - size // 4, size + size // 4 + 1), key=cost))
