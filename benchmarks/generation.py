"""Generation on the engine beside stock `generate`, on the emulator, or on Trainium with NEURON_HF_EMULATE=0.

    python -m benchmarks.generation            # print the results
    python -m benchmarks.generation --write    # and put them in docs/generation.md

Each variant runs in its own process. On the emulator a compile takes no time, so stock needs no first round.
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
PROMPTS, SAMPLES = 32, 8
ENGINE = "Engine"
VARIANTS = {"Stock": {}, "Stock, static cache": {"cache_implementation": "static"}, ENGINE: {}}


def prompts():
    """The first words of the questions, from a few to all of them."""
    words = " ".join(QUESTIONS * 2).split()
    return [" ".join(words[index : index + 4 + index * 37 % 64]) for index in range(PROMPTS)]


def load(arguments):
    """Imports are late because the device and the adapters are chosen by the environment at `import torch`."""
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=getattr(torch, arguments.dtype))
    chats = [[{"role": "user", "content": question}] for question in prompts() for _ in range(SAMPLES)]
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

    from neuron_hf import backend
    from neuron_hf.generation import engine_for

    model, inputs = load(arguments)

    # GRPO's sampling. No row may end early, so that every variant does the same work.
    lengths = {"max_new_tokens": arguments.tokens, "min_new_tokens": arguments.tokens}
    config = transformers.GenerationConfig(do_sample=True, top_k=0, **lengths, **VARIANTS[variant])
    prompt_lengths = inputs["attention_mask"].cpu().sum(1).tolist()
    if variant == ENGINE:
        plan = {"rows": len(prompt_lengths), "longest_prompt": max(prompt_lengths), "prompts": prompt_lengths}
        for job in engine_for(model).prepare(config, **plan, copies=SAMPLES, dtype=model.dtype, steps=10):
            job()
    elif not backend.describe().emulated:
        model.generate(**inputs, generation_config=config)
    torch.manual_seed(0)
    result = counted(model.generate, **inputs, generation_config=config)
    return result | {"programs": backend.counters().programs, "lengths": (min(prompt_lengths), max(prompt_lengths))}


def report(results, arguments):
    import torch
    import transformers

    from neuron_hf import backend

    def each_step(count):
        return "n/a" if count is None else f"{count / arguments.tokens:,.2f}".rstrip("0").rstrip(".")

    lines = [
        "| Variant | Seconds | Tokens a second | Programs | Launches a token | Syncs a token | Fallbacks a token |",
        "|---|---|---|---|---|---|---|",
    ]
    for variant, run in results.items():
        cells = [
            variant,
            f"{run['seconds']:.1f}",
            f"{PROMPTS * SAMPLES * arguments.tokens / run['seconds']:.0f}",
            str(run["programs"] or "n/a"),
        ]
        lines.append(f"| {' | '.join(cells + [each_step(run[name]) for name in ('launches', 'syncs', 'fallbacks')])} |")
    fastest = min(run["seconds"] for variant, run in results.items() if variant != ENGINE)
    note = f"The engine runs at {fastest / results[ENGINE]['seconds']:.2f} times the speed of stock."
    device = backend.describe()
    where = f"the emulator ({processor()}, threads: {torch.get_num_threads()})" if device.emulated else device.chip
    shortest, longest = results[ENGINE]["lengths"]
    origin = (
        f"`{arguments.model}` in {arguments.dtype}, {PROMPTS} prompts of {shortest} to {longest} tokens x {SAMPLES} "
        f"completions x {arguments.tokens} tokens, on {where}, with torch {torch.__version__} and transformers "
        f"{transformers.__version__}. Times and counts include the prefill."
    )
    return "\n\n".join([origin, "\n".join(lines), note])


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--dtype", default="float32", choices=["bfloat16", "float32"], help="many CPUs are slow in bf16"
    )
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--static", action="store_true", help="also time stock with a static cache")
    parser.add_argument("--write", action="store_true", help="replace the results in docs/generation.md")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    os.environ.setdefault("NEURON_HF_EMULATE", "1")

    results = {}
    for variant in [name for name, options in VARIANTS.items() if arguments.static or not options]:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            results[variant] = process.submit(measure, variant, arguments).result()
        print(f"{variant}: {results[variant]['seconds']:.1f} s", flush=True)
    text = report(results, arguments)
    print(text)
    if arguments.write:
        replace_section("generation.md", "results", text)


if __name__ == "__main__":
    main()
