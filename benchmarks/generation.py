"""Generation on the engine beside stock `generate`, on the emulator, or on Trainium with NEURON_HF_EMULATE=0.

    python -m benchmarks.generation            # print the results
    python -m benchmarks.generation --write    # and put them in docs/generation.md

Each variant runs in its own process. A first round pays for all compiles; the fastest of the next rounds is reported.
"""

import argparse
import multiprocessing
import os
import time
from concurrent.futures import ProcessPoolExecutor

from benchmarks.pages import processor, replace_section

QUESTIONS = [
    "A train leaves at 9:40 and arrives at 13:05, with two stops of 12 minutes each. How long is it moving?",
    "Explain to a ten-year-old why the sky is blue by day and red at sunset, in three short paragraphs.",
    "Write a Python function that merges two sorted lists without calling sort, and say what it costs.",
    "A shop sells pens at 3 for $4 and pads at 2 for $7. What do 12 pens and 6 pads cost? Show each step.",
]
SAMPLES = 4
ENGINE = "Engine"
VARIANTS = {
    "Stock, growing cache": {},
    "Stock, static cache": {"cache_implementation": "static", "disable_compile": True},
    "Stock, static cache, compiled": {"cache_implementation": "static"},
    ENGINE: {},
}


def load(arguments):
    """Imports are late because the device and the adapters are chosen by the environment at `import torch`."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    chats = [[{"role": "user", "content": question}] for question in QUESTIONS for _ in range(SAMPLES)]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    return model.to("neuron"), inputs.to("neuron")


def counted(function, *args, **kwargs):
    from neuron_hf import backend

    before, start = backend.counters()._asdict(), time.perf_counter()
    function(*args, **kwargs).cpu()
    seconds = time.perf_counter() - start
    after = backend.counters()._asdict()
    return {"seconds": seconds} | {name: None if n is None else n - before[name] for name, n in after.items()}


def measure(variant, arguments):
    os.environ["NEURON_HF_DISABLE"] = "0" if variant == ENGINE else "1"
    import torch
    import transformers

    from neuron_hf.generation import engine_for

    model, inputs = load(arguments)

    def config(tokens):
        # GRPO's sampling. No row may end early, so that every variant does the same work.
        lengths = {"max_new_tokens": tokens, "min_new_tokens": tokens}
        return transformers.GenerationConfig(do_sample=True, top_k=0, **lengths, **VARIANTS[variant])

    def generate(tokens):
        return model.generate(**inputs, generation_config=config(tokens))

    def first_round():
        if variant == ENGINE:
            rows, width = inputs["input_ids"].shape
            plan = {"rows": rows, "longest_prompt": width, "dtype": model.dtype, "steps": 10}
            for job in engine_for(model).prepare(config(arguments.tokens), **plan):
                job()
        return generate(arguments.tokens)

    torch.manual_seed(0)
    programs = counted(first_round)["programs"]
    best = min((counted(generate, arguments.tokens) for _ in range(arguments.rounds)), key=lambda run: run["seconds"])
    result = best | {"programs": programs, "tokens": len(inputs["input_ids"]) * arguments.tokens}
    if variant == ENGINE and best["moved_bytes"] is not None:
        result["traffic"] = last_steps_traffic(model, inputs, best, counted(generate, arguments.tokens - 1), arguments)
    if variant == ENGINE:
        rounds = range(arguments.rounds)
        result["floor"] = min(
            counted(bare_products, model, len(inputs["input_ids"]), arguments)["seconds"] for _ in rounds
        )
    return result


def bare_products(model, rows, arguments):
    """The matrix products of decoding and nothing else: no attention, prefill or sampling."""
    import torch

    weights = [part.weight.detach() for part in model.modules() if isinstance(part, torch.nn.Linear)]
    inputs = {weight.size(1): weight.new_ones(rows, weight.size(1)) for weight in weights}
    for _ in range(arguments.tokens):
        for weight in weights:
            product = inputs[weight.size(1)] @ weight.T
    return product


def last_steps_traffic(model, inputs, whole, one_short, arguments):
    """Bytes that the last decode step moves, and the least it could: the weights and the context in use, once."""
    from neuron_hf.generation import engine_for
    from neuron_hf.generation.runner import cache_layout
    from neuron_hf.model.architecture import examine

    rows, width = inputs["input_ids"].shape
    context = engine_for(model).plan.context_for(width + arguments.tokens - 1)
    cache = rows * context * cache_layout(examine(model), None).bytes_a_token
    return whole["moved_bytes"] - one_short["moved_bytes"], sum(p.nbytes for p in model.parameters()) + cache


def report(results, arguments):
    import torch
    import transformers

    from neuron_hf import backend

    def each_step(count):
        return "n/a" if count is None else f"{count / arguments.tokens:,.2f}".rstrip("0").rstrip(".")

    lines = [
        "| Variant | Seconds | Tokens a second | Programs | Launches a step | Syncs a step | Fallbacks a step |",
        "|---|---|---|---|---|---|---|",
    ]
    for variant, run in results.items():
        cells = [
            variant,
            f"{run['seconds']:.1f}",
            f"{run['tokens'] / run['seconds']:.0f}",
            str(run["programs"] or "n/a"),
        ]
        lines.append(f"| {' | '.join(cells + [each_step(run[name]) for name in ('launches', 'syncs', 'fallbacks')])} |")
    fastest = min(run["seconds"] for variant, run in results.items() if variant != ENGINE)
    notes = [f"The engine runs at {fastest / results[ENGINE]['seconds']:.2f} times the speed of stock at its best."]
    floor = results[ENGINE]["floor"]
    notes.append(
        f"The decode steps' bare matrix products take {floor:.1f} s, which bounds that at {fastest / floor:.2f}."
    )
    if traffic := results[ENGINE].get("traffic"):
        moved, least = traffic
        notes.append(
            f"Its last decode step moves {moved / 1e6:.0f} MB as the emulator counts, {moved / least:.2f} times the "
            f"weights plus the context in use ({least / 1e6:.0f} MB)."
        )
    device = backend.describe()
    where = f"the emulator ({processor()}, threads: {torch.get_num_threads()})" if device.emulated else device.chip
    origin = (
        f"`{arguments.model}` in {arguments.dtype}, {len(QUESTIONS)} prompts x {SAMPLES} samples x {arguments.tokens} "
        f"tokens, timed rounds: {arguments.rounds}, on {where}, with torch {torch.__version__} and transformers "
        f"{transformers.__version__}."
    )
    return "\n\n".join([origin, "\n".join(lines), " ".join(notes)])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--dtype", default="float32", choices=["bfloat16", "float32"], help="many CPUs are slow in bf16"
    )
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--write", action="store_true", help="replace the results in docs/generation.md")
    arguments = parser.parse_args()
    if arguments.tokens < 2 or arguments.rounds < 1:
        parser.error("--tokens must be at least 2, and --rounds at least 1")
    os.environ.setdefault("NEURON_HF_EMULATE", "1")

    results = {}
    for variant in VARIANTS:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[variant] = process.submit(measure, variant, arguments).result()
        print(f"{variant}: {results[variant]['seconds']:.1f} s", flush=True)
    text = report(results, arguments)
    print(text)
    if arguments.write:
        replace_section("generation.md", "results", text)


if __name__ == "__main__":
    main()
