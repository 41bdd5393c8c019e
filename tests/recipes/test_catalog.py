"""The shipped files, how a recipe is put together, and the command that prints it."""

import dataclasses
import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
import yaml
from accelerate.commands.config.config_args import load_config_from_file

from neuron_hf import hardware
from neuron_hf.cli import commands
from neuron_hf.errors import UsageError
from neuron_hf.recipes import catalog, declared, export, rewards

SFT = "qwen3-0.6b-sft"
# As the Hub counts each checkpoint's tensors, with tied ones once.
PARAMETERS = {
    "gemma-2-27b": 27_227_128_320,
    "gpt-oss-20b": 20_914_757_184,
    "llama-3-8b": 8_030_261_248,
    "llama-3.1-405b": 405_853_388_800,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.1-8b": 8_030_261_248,
    "mixtral-8x7b": 46_702_792_704,
    "olmo-3-7b": 7_298_011_136,
    "qwen2-vl-2b": 2_208_985_600,
    "qwen3-0.6b": 596_049_920,
    "qwen3-0.6b-base": 596_049_920,
    "qwen3-30b-a3b": 30_532_122_624,
    "qwen3-4b-instruct": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3.5-9b": 9_409_813_744,  # without its head for multi-token prediction, which Transformers does not load
    "smollm2-135m": 134_515_008,
    "smollm3-3b": 3_075_098_624,
}


def write(text, name="mine.yaml"):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(text)
    return name


@pytest.mark.parametrize("model", catalog.names(catalog.PARTS["model"]))
def test_a_model_file_has_the_published_size(model):
    config = transformers.AutoConfig.for_model(**catalog.resolve(SFT, [f"model={model}"]).model_config)
    sees = hasattr(config, "vision_config")
    kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    with torch.device("meta"):
        assert kind.from_config(config).num_parameters() == PARAMETERS[model]


@pytest.mark.parametrize("name", catalog.names(catalog.PARTS["hardware"]))
def test_each_hardware_file_has_its_accelerate_config(name):
    recipe, path = catalog.resolve(SFT, [f"hardware={name}"]), catalog.ROOT / "accelerate" / f"{name}.yaml"
    assert yaml.safe_load(path.read_text()) == recipe.accelerate_config
    assert load_config_from_file(str(path)).num_processes == recipe.hardware.cores


@pytest.mark.parametrize("trainer", declared.TRAINERS)
def test_the_keys_and_choices_are_those_of_trls_parser(trainer):
    parser, known = importlib.import_module(f"trl.scripts.{trainer}").make_parser(), declared.arguments(trainer)
    assert set(known) == {f.name for cls in parser.dataclass_types for f in dataclasses.fields(cls) if f.init}
    choices = {action.dest: list(action.choices) for action in parser._actions if action.choices}
    assert choices == {name: known[name].choices for name in choices}
    assert "dtype" in choices


def test_trls_answer_is_kept_and_no_fault_of_the_cache_stops_a_recipe(monkeypatch):
    table, asked = declared._table(), []
    monkeypatch.setattr(declared, "_ask_trl", lambda: asked.append(1) or json.dumps(table).encode())
    monkeypatch.setenv("XDG_CACHE_HOME", str(Path("cache").absolute()))
    read = declared._table.__wrapped__
    assert (read(), read(), len(asked)) == (table, table, 1)
    [kept] = Path("cache").rglob("*.json")
    kept.write_text("{")
    assert (read(), read(), len(asked)) == (table, table, 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(kept.absolute()))  # no folder can be made under a file
    assert read() == table


def test_another_trl_is_asked_again(monkeypatch):
    before = declared._fingerprint()
    write("raise ImportError('half installed')", "trl/__init__.py")
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "trl", raising=False)
    assert declared._fingerprint() != before
    with pytest.raises(UsageError, match=r"cannot import TRL .* half installed"):
        declared._ask_trl.__wrapped__()


def test_listing_imports_no_torch():
    code = "import sys; from neuron_hf.cli.commands import main; main(['recipes']); assert 'torch' not in sys.modules"
    listed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert [line.split()[0] for line in listed.splitlines()] == catalog.names()


@pytest.mark.parametrize("name", catalog.names())
def test_a_standalone_copy_is_the_same_recipe(name):
    recipe = catalog.resolve(name, ["run_name='None'", "model_init_kwargs={a: '2e-5', b: 2e-5}", "env.A=010"])
    text = export.standalone(recipe)
    assert str(catalog.ROOT) not in text
    assert catalog.resolve(write(text, f"{name}.yaml")) == recipe


def test_precedence_is_shared_files_then_recipes_then_the_command_line():
    path = write("seed: 1\nextends: llama-3-8b-lora\nlora_r: 4\nlora_alpha: 4\n")
    given = catalog.resolve(path, ["lora_alpha=8"]).arguments
    names = ("num_train_epochs", "dtype", "per_device_train_batch_size", "lora_r", "lora_alpha", "output_dir")
    assert [given[name] for name in names] == [2, "bfloat16", 4, 4, 8, "outputs/mine"]


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("learning_rate=2e-5", 2e-5),
        ("learning_rate='2E-5'", 2e-5),
        ("max_steps=1e3", 1000),
        ("max_steps=010", 10),
        ("--max-steps=1_000", 1000),
        ("max_length=None", None),
        ("eval_strategy=no", "no"),
        ("packing=yes", True),
        ("run_name=1.10", "1.10"),
        ("run_name=a: b=c # d", "a: b=c # d"),
        ("report_to=none", "none"),
        ("resume_from_checkpoint=true", True),
        ("lora_target_modules=[q_proj, v_proj]", ["q_proj", "v_proj"]),
        ("lr_scheduler_kwargs={min_lr: 1e-6}", {"min_lr": 1e-6}),
    ],
)
def test_a_value_takes_its_arguments_type(override, value):
    given = catalog.resolve(SFT, [override]).arguments[override.split("=")[0].lstrip("-").replace("-", "_")]
    assert (given, type(given)) == (value, type(value))


def test_what_describes_a_model_a_dataset_or_hardware_lapses_with_it():
    name = "llama-3-8b-sft-gsm8k"
    assert catalog.resolve(name, ["model_name_or_path=other"]).model_config is None
    assert "dataset_config" not in catalog.resolve(name, ["dataset_name=other"]).arguments
    assert catalog.resolve(name, ["dataset_config=en", "dataset_name=other"]).arguments["dataset_config"] == "en"
    assert "dataset_name" not in catalog.resolve(name, ["datasets=[{path: other}]"]).arguments
    assert catalog.resolve("llama-3.1-405b-sft", ["hardware=2-cores"]).hardware.tp == 1


@pytest.mark.parametrize("name", [*hardware.INSTANCES, "ml.trn2.48xlarge"])
def test_an_instances_name_takes_all_of_its_cores(name):
    place, instance = catalog.resolve("llama-3.1-405b-sft", [f"hardware={name}"]).hardware, hardware.instance(name)
    assert (place.instance, place.cores, place.dp_shard) == (instance.name, instance.cores, instance.cores)
    assert catalog.resolve(SFT, [f"hardware={name}", "hardware.tp=2"]).hardware.tp == 2
    assert catalog.resolve(write(f"extends: {SFT}\nhardware: {name}"), ["hardware=1-core"]).hardware.cores == 1


def test_each_trainer_has_a_task_and_no_task_describes_a_recipe():
    found = {trainer: catalog.resolve(write(f"model: qwen3-0.6b\ntask: {trainer}")) for trainer in declared.TRAINERS}
    assert all((recipe.trainer, recipe.description) == (trainer, "") for trainer, recipe in found.items())


def test_hsdp_with_tp():
    recipe = catalog.resolve("llama-3.1-70b-sft", ["hardware.nodes=4", "hardware.dp_shard=32"])
    assert list(recipe.accelerate_config["parallelism_config"].values()) == [2, 32, 4]
    assert (recipe.accelerate_config["num_machines"], recipe.accelerate_config["num_processes"]) == (4, 256)
    assert hardware.instance(f"ml.{recipe.hardware.instance}").cores == recipe.hardware.cores_per_node


def test_files_and_data_are_found_beside_the_recipe():
    write("model_name_or_path: my/model\n", "sub/model.yaml")
    write("", "sub/rows-1.jsonl")
    recipe = catalog.resolve(write("model: model.yaml\ntask: sft\ndataset_name: rows-*.jsonl\n", "sub/mine.yaml"))
    assert recipe.arguments["model_name_or_path"] == "my/model"
    assert recipe.arguments["dataset_name"] == str(Path("sub/rows-*.jsonl").absolute())


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("lerning_rate: 1", "mine.yaml:2: unknown key 'lerning_rate'; the nearest is 'learning_rate'"),
        ("hardwear: 1-core", "the nearest is 'hardware'"),
        ("hardware: {node: 2}", "the nearest is 'hardware.nodes'"),
        ("tp: 2", "the nearest is 'hardware.tp'"),
        ("model: qwen3-06b", "the nearest is 'qwen3-0.6b'"),
        ("num_generations: 4", "is for grpo and rloo, and this is sft"),
        ("learning_rate: 0,001", "mine.yaml:2: learning_rate must be a number"),
        ("learning_rate:", "must be a number"),
        ("learning_rate: 1e999", "must be a number"),
        ("max_steps: 1.5", "must be a whole number"),
        ("bf16: maybe", "true or false"),
        ("learning_rate.x: 1", "is set as a whole"),
        ("recipe_version: 2", "upgrade neuron-hf"),
        ("hardware: trn1.32xlarge", "choose one of trn2.3xlarge"),
        ("hardware.tp: 3", "does not divide"),
        ("hardware.dp_shard: 3", "must be `all` or divide 4"),
        ("hardware.nodes: 0", "at least 1"),
        ("hardware.nodes: 2", "no EFA"),
        ("hardware.cores_per_node: 8", "has 4 cores"),
        ("hardware: 64-cores\nhardware.tp: 16", "8 key-value heads"),
        ("dataset_name: null", "names no data"),
    ],
)
def test_a_fault_is_named(line, message):
    with pytest.raises(UsageError) as caught:
        catalog.resolve(write(f"extends: {SFT}\n{line}\n"))
    assert message in str(caught.value)


def test_a_misspelt_extends_is_named_before_the_missing_task():
    with pytest.raises(UsageError, match="the nearest is 'extends'"):
        catalog.resolve(write(f"extend: {SFT}\n"))


def test_the_command(capsys):
    def printed(*words):
        assert commands.main(["recipes", *words]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    assert printed(SFT, "learning_rate=3e-5") == catalog.resolve(SFT).arguments | {"learning_rate": 3e-5}
    assert printed(SFT, "--accelerate", "hardware=2-cores")["num_processes"] == 2
    assert printed("--accelerate", SFT)["num_processes"] == 4
    assert printed(SFT, "dataset_name=a.csv")["datasets"] == [{"path": "csv", "data_files": "a.csv"}]
    assert "dataset_columns" in printed("llama-3-8b-lora")
    assert commands.main(["recipes", "qwen3-0.6b-stf"]) == 2
    assert f"the nearest is '{SFT}'" in capsys.readouterr().err


def test_last_number():
    cases = {"so $1,250.00.": 1.0, "1250, not 3": 0.0, "none": 0.0, "1300-1250": 1.0, "it is -1250": 0.0}
    chats = [[{"role": "assistant", "content": text}] for text in cases]
    for completions in (list(cases), chats):
        assert rewards.last_number(completions, ["2 + 2\n#### 1,250"] * len(cases)) == list(cases.values())
    assert rewards.last_number(["1"], ["no number"]) == [None]


def test_tasks_may_be_listed_without_brackets():
    listed, bracketed = (catalog.resolve("qwen3-0.6b-grpo", [f"task={x}"]) for x in ("grpo,lora", "[grpo, lora]"))
    assert listed.arguments == bracketed.arguments and listed.arguments["use_peft"]
