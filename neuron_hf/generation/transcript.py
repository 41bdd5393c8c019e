"""The answer in stock's layout, written a column at a time, so stopping criteria and streamers see what they expect."""

from collections.abc import Sequence

import torch

from neuron_hf.generation.options import Options
from neuron_hf.generation.scheduler import Request


class Transcript:
    def __init__(self, options: Options, requests: Sequence[Request]) -> None:
        self._options = options
        self._requests = requests
        rows, self._start = options.ids.shape
        self._end = self._start
        self._ids = torch.cat([options.ids, options.ids.new_zeros(rows, options.new_tokens)], dim=1)
        self._stopped = torch.zeros(rows, dtype=torch.bool)
        if options.streamer is not None:
            options.streamer.put(options.ids)

    @property
    def complete(self) -> bool:
        return bool(self._stopped.all())

    def advance(self) -> None:
        """Write each column that all rows have reached, and end the requests that a criterion stops."""
        options = self._options
        while not self.complete:
            # With no end-of-sequence token stock pads nothing: a stopped row runs on until all have stopped.
            padded = self._stopped.tolist() if options.stop_tokens else [False] * len(self._requests)
            column, step = [], self._end - self._start
            for request, is_padded in zip(self._requests, padded, strict=True):
                request.finished |= is_padded
                if not is_padded and len(request.tokens) <= step:
                    return
                column.append(options.pad_token if is_padded else request.tokens[step])
            self._ids[:, self._end] = tokens = torch.tensor(column)
            self._end += 1
            self._stopped |= options.criteria(self._ids[:, : self._end], None)
            if options.streamer is not None:
                options.streamer.put(tokens)
        for request in self._requests:
            request.finished = True

    def close(self) -> torch.Tensor:
        if self._options.streamer is not None:
            self._options.streamer.end()
        return self._ids[:, : self._end].contiguous()
