"""What neuron-hf tells its user: one line on standard error, once, from the first rank."""

import functools
import logging
import os

logger = logging.getLogger("neuron_hf")
if not logger.handlers:
    _handler = logging.StreamHandler()
    _handler.setFormatter(logging.Formatter("[neuron-hf] %(message)s"))
    logger.addHandler(_handler)
    logger.setLevel(logging.INFO)
    logger.propagate = False


def announce(message: str) -> None:
    if os.environ.get("RANK", "0") == "0":
        logger.info(message)


announce_once = functools.cache(announce)


@functools.cache
def warn_once(message: str) -> None:
    """Warnings come from any rank: only one of them may meet the cause."""
    logger.warning("warning: %s", message)
