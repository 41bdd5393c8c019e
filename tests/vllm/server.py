"""A server on loopback that speaks vLLM's protocol for a tiny model, and can be made to misbehave."""

import copy
import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch

from neuron_hf.backend import regions
from neuron_hf.vllm.server_settings import EXTENSION
from tests.support import tiny
from tests.vllm.worker import Worker

BASE = "served-model"
MAX_MODEL_LEN = 256
DROP = object()  # a fault's answer: close the connection without one


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


def make_info(dtype=torch.float32, variables=None, **sections):
    config = {
        "model_config": {"dtype": str(dtype), "logprobs_mode": "processed_logprobs", "quantization": None},
        "parallel_config": {"worker_extension_cls": EXTENSION, "data_parallel_size": 1, "worker_cls": "auto"},
        "lora_config": {"max_lora_rank": 16, "max_loras": 4},
        "cache_config": {"cache_dtype": "auto"},
        "additional_config": {},
    }
    config |= {name: changes and config[name] | changes for name, changes in sections.items()}
    return {"vllm_config": config, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True} | (variables or {})}


class Server:
    """`fault(route, body)` runs before each request; it may raise `Refusal`, or return an answer or DROP."""

    def __init__(self, model, style="neuron", name=BASE, **settings):
        self.model, self.style, self.name = model, style, name
        self.unpaused = threading.Event()
        self.info = make_info(model.dtype, **settings)
        self.fault = lambda route, body: None
        self.requests = []
        self.logins = set()
        self.restart()
        self._draws = torch.Generator().manual_seed(0)
        self._lock = regions.lock  # a forward in this thread would change globals that the trainer's compile reads
        self._http = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._http.owner = self
        self.url = f"http://127.0.0.1:{self._http.server_port}"

    def __enter__(self):
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._http.shutdown()
        self._http.server_close()

    def restart(self):
        self.worker = Worker(copy.deepcopy(self.model), self.style)
        self.adapters = {}
        self.unpaused.set()

    def handle(self, route, body):
        self.requests.append((route, body))
        if (answer := self.fault(route, body)) is not None:
            return answer
        routes = {
            "/health": lambda: "",
            "/server_info": lambda: self.info,
            "/version": lambda: {"version": "0.35.0"},
            "/openapi.json": lambda: {"paths": dict.fromkeys(routes)},
            "/pause": lambda: self.unpaused.clear() or {"status": "paused"},
            "/resume": lambda: self.unpaused.set() or {"status": "resumed"},
            "/reset_prefix_cache": lambda: {"success": True},
            "/collective_rpc": lambda: {"results": [getattr(self.worker, body["method"])(*body["args"])]},
            "/v1/models": self._models,
            "/v1/load_lora_adapter": lambda: self._load_adapter(**body),
            "/v1/unload_lora_adapter": lambda: self._unload_adapter(**body),
            "/v1/completions": lambda: self._complete(body),
            "/inference/v1/generate": lambda: self._generate(body),
        }
        if route not in routes:
            raise Refusal(404, "Not Found")
        if route in ("/v1/completions", "/inference/v1/generate") and not self.unpaused.wait(30):
            raise Refusal(400, "left paused")
        with self._lock, torch.no_grad():
            return routes[route]()

    def _models(self):
        adapters = [{"id": name, "root": path, "parent": self.name} for name, (path, _) in self.adapters.items()]
        return {
            "data": [{"id": self.name, "root": self.name, "parent": None, "max_model_len": MAX_MODEL_LEN}, *adapters]
        }

    def _load_adapter(self, lora_name, lora_path):
        if lora_name in self.adapters:
            raise Refusal(400, "already loaded")
        if not Path(lora_path).is_dir():
            raise Refusal(404, "no adapter there")
        self.adapters[lora_name] = lora_path, self.worker.with_adapter(lora_path)
        return "Success"

    def _unload_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise Refusal(404, "no such adapter")
        return "Success"

    def _complete(self, body):
        choices = []
        for prompt in body["prompt"] if isinstance(body["prompt"][0], list) else [body["prompt"]]:
            for steps in self._sample(body["model"], prompt, body):
                tokens, values = [step[0] for step in steps], [step[1] for step in steps]
                names = [f"token_id:{token}" for token in tokens]
                tops = [{f"token_id:{token}": value for token, value in step[3].items()} for step in steps]
                logprobs = {"tokens": names, "token_logprobs": values, "top_logprobs": tops}
                wanted = body["logprobs"] is not None
                choices.append(
                    {"prompt_token_ids": prompt, "token_ids": tokens, "logprobs": logprobs if wanted else None}
                )
        return {"choices": choices}

    def _generate(self, body):
        def entry(token, value):
            return {"token_id": token, "logprob": value}

        def choice(steps):
            content = [
                entry(token, value) | {"top_logprobs": [entry(*each) for each in top.items()]}
                for token, value, _, top in steps
            ]
            tokens, _, masks, _ = zip(*steps, strict=True)
            return {"token_ids": tokens, "logprobs": {"content": content}, "sampling_mask": masks}

        return {"choices": list(map(choice, self._sample(body["model"], body["token_ids"], body["sampling_params"])))}

    def _sample(self, name, prompt, options):
        """For each completion, the (token, log-prob, candidates, likeliest log-probs) of each step."""
        if name != self.name and name not in self.adapters:
            raise Refusal(404, f"The model `{name}` does not exist.")
        model = self.worker.graph if name == self.name else self.adapters[name][1]
        ids, rows = torch.tensor([prompt] * options.get("n", 1)), [[] for _ in range(options.get("n", 1))]
        for _ in range(options["max_tokens"]):
            logits = model(input_ids=ids, use_cache=False).logits[:, -1].float() / (options["temperature"] or 1)
            if options.get("top_k", 0) > 0:
                logits = logits.masked_fill(logits < logits.topk(options["top_k"]).values[:, -1:], -torch.inf)
            drawn = torch.multinomial(logits.softmax(1), 1, generator=self._draws)
            tokens = drawn if options["temperature"] else logits.argmax(1, keepdim=True)
            for row, token, values in zip(rows, tokens[:, 0].tolist(), logits.log_softmax(1), strict=True):
                if not row or row[-1][0] != tiny.EOS:
                    candidates, count = values.isfinite().nonzero()[:, 0].tolist(), options.get("logprobs") or 0
                    top = [token, *values.topk(min(count, len(candidates))).indices.tolist()] if count else []
                    row.append((token, values[token].item(), candidates, {each: values[each].item() for each in top}))
            ids = torch.cat([ids, tokens], 1)
        return rows


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
        self.server.owner.logins.add(self.headers.get("Authorization"))
        try:
            status, answer = 200, self.server.owner.handle(self.path.partition("?")[0], body)
        except Exception as error:
            status, answer = getattr(error, "status", 500), {"error": {"message": repr(error)}}
        if answer is DROP:
            self.connection.shutdown(socket.SHUT_RDWR)
            return
        data = (answer if isinstance(answer, str) else json.dumps(answer)).encode()
        self.send_response(status)
        self.send_header("Content-Type", "text/plain" if isinstance(answer, str) else "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_POST = do_GET

    def log_message(self, *args):
        pass
