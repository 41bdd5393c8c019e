"""Shrink a recipe: a tiny model of its family, made-up rows in its dataset's columns, and at most two ranks."""

import json
import random
import subprocess
import sys
from pathlib import Path

from neuron_hf.recipes import catalog
from tests.matrix.script_cells import LINEAR_ATTENTION
from tests.support import processes, quantized, tiny

STEPS = 4
NO_CHAT_TEMPLATE = {"meta-llama/Meta-Llama-3-8B"}


def by_ids(completion_ids, **_):
    """A random model all but never states the answer, and equal rewards have no gradient."""
    return [sum(ids) % 5 for ids in completion_ids]


def make_row(dataset, rng):
    def words():
        return " ".join(rng.choices(tiny.WORDS, k=rng.randint(3, 40)))

    def chat(question):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": words()}]

    question = words()
    return {
        "trl-lib/Capybara": {"source": "made up", "messages": chat(question), "num_turns": 2},
        "trl-lib/ultrafeedback_binarized": {"chosen": chat(question), "rejected": chat(question), "score_chosen": 8.0},
        "trl-lib/kto-mix-14k": {"prompt": question, "completion": f" {words()}", "label": rng.random() < 0.5},
        "openai/gsm8k": {"question": question, "answer": f"{words()}\n#### 7"},
        "wikimedia/wikipedia": {"id": "1", "title": "w1", "text": " ".join(words() for _ in range(10))},
    }[dataset]


def save_model(recipe, folder):
    config = recipe.model_config
    if config["model_type"] == "qwen2_vl":
        from tests.support import tiny_vision

        model, processor = tiny_vision.make_model(), tiny_vision.make_processor()
    elif config["model_type"] == "qwen3_5":
        model, processor = tiny.make_model("qwen3_5_text", **LINEAR_ATTENTION), tiny.make_tokenizer()
    else:
        model = tiny.make_model(config["model_type"], tie_word_embeddings=config["tie_word_embeddings"])
        processor = tiny.make_tokenizer()
    if recipe.arguments["model_name_or_path"] in NO_CHAT_TEMPLATE:
        processor.chat_template = processor.pad_token = None
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if "quantization_config" in config:
        quantized.rewrite(folder, config["quantization_config"]["quant_method"])


def save_data(dataset, folder):
    folder.mkdir()
    if dataset == "trl-lib/llava-instruct-mix":
        from tests.support import tiny_vision

        tiny_vision.make_rows("SFT", 32, seed=0).to_parquet(folder / "train.parquet")
        return
    rng = random.Random(0)
    for split, count in {"train": 64, "test": 5}.items():
        (folder / f"{split}.jsonl").write_text("".join(f"{json.dumps(make_row(dataset, rng))}\n" for _ in range(count)))


def shrink(name, folder):
    """The overrides that do it. A layout keeps its kind: DP, FSDP, TP, CP or EP."""
    recipe = catalog.resolve(name)
    given, hardware = recipe.arguments, recipe.hardware
    save_model(recipe, folder / "model")
    overrides = {"model_name_or_path": folder / "model", "output_dir": folder / "out", "max_steps": STEPS}
    overrides |= {"logging_steps": 1, "save_strategy": "steps", "save_steps": 2, "warmup_steps": 0}
    overrides["gradient_accumulation_steps"] = min(given.get("gradient_accumulation_steps", 1), 2)
    if not Path(given["dataset_name"]).is_dir():
        save_data(given["dataset_name"], folder / "data")
        overrides["dataset_name"] = folder / "data"
    if given.get("max_length"):
        overrides["max_length"] = 128
    if "max_completion_length" in given:
        overrides["max_completion_length"] = 6
    if "reward_funcs" in given:
        overrides["reward_funcs"] = [*given["reward_funcs"], f"{__name__}.by_ids"]
    if recipe.trainer == "distillation":
        for part in (tiny.make_model(recipe.model_config["model_type"], seed=1), tiny.make_tokenizer()):
            part.save_pretrained(folder / "teacher")
        overrides["teacher_model_name_or_path"] = folder / "teacher"
    overrides |= {"hardware.nodes": 1, "hardware.cores_per_node": min(hardware.cores, 2)}
    overrides |= {f"hardware.{axis}": min(getattr(hardware, axis), 2) for axis in ("tp", "cp", "ep")}
    if "num_generations" in given:  # a round must still hold whole groups
        rows = given["per_device_train_batch_size"] * overrides["gradient_accumulation_steps"]
        overrides["num_generations"] = min(given["num_generations"], rows)
    return [f"{key}={value}" for key, value in overrides.items()]


def command(folder, module, *words):
    """Run a command of this environment, such as `accelerate`, in `folder`."""
    environment = processes.environment(processes.NEURON | {"HF_DATASETS_CACHE": str(folder / "cache")})
    line = [str(Path(sys.executable).with_name(module)), *map(str, words)]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def launch(folder, name, overrides):
    config = command(folder, "neuron-hf", "recipes", name, *overrides, "--accelerate").stdout
    (folder / "accelerate.yaml").write_text(config)
    options = ["--config_file", "accelerate.yaml", "--main_process_port", 0]
    return command(folder, "accelerate", "launch", *options, "-m", "neuron_hf.recipes", name, *overrides)


def logged(output, key):
    state = json.loads((output / "trainer_state.json").read_text())
    return [log[key] for log in state["log_history"] if key in log]
