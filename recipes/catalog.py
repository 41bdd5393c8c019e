"""Find a recipe and resolve it: its model, task and hardware files, then its own keys, then `key=value`."""

import glob
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from neuron_hf import hardware as machines
from neuron_hf.errors import UsageError
from neuron_hf.recipes import arguments, declared, layout, safe_yaml
from neuron_hf.recipes.declared import TRAINERS, Argument
from neuron_hf.recipes.safe_yaml import Entry, Plain, Written, infer
from neuron_hf.recipes.spelling import quote, unknown

ROOT = Path(__file__).resolve().parent
VERSION = 1
MAX_FILES = 32
SUFFIXES = (".yaml", ".yml")
PARTS = {"task": ROOT / "tasks", "model": ROOT / "models", "hardware": ROOT / "hardware"}
# The keys that are not TRL's arguments, with their types.
OWN_KEYS = {"description": "str", "trainer": "str"} | dict.fromkeys(
    ["model_config", "dataset_columns", "env"], "dict | None"
)
OWN_KEYS |= {f"hardware.{name}": kind for name, kind in layout.FIELDS.items()}
DATA_SOURCES = ("dataset_name", "datasets")
# These describe one dataset or model, so they lapse when a later file or the command line names another.
DEPENDENTS = {
    "model_name_or_path": ["model_config"],
    "dataset_name": ["datasets", "dataset_config"],
    "datasets": ["dataset_name", "dataset_config"],
}
# Within one file these apply first, so that the order of its lines does not matter.
FIRST = ["recipe_version", *DEPENDENTS]


@dataclass(frozen=True)
class Recipe:
    name: str
    description: str
    trainer: str
    arguments: dict[str, Any]  # TRL's own
    model_config: dict[str, Any] | None  # for `AutoConfig.for_model(**model_config)`
    hardware: layout.Hardware
    dataset_columns: dict[str, Any] | None
    env: dict[str, str]

    @property
    def accelerate_config(self) -> dict[str, Any]:
        return layout.accelerate_config(self.hardware)


def names(folder: Path = ROOT) -> list[str]:
    return sorted(path.stem for path in folder.glob("*.yaml"))


def is_recipe(word: str) -> bool:
    return word.lower().endswith(SUFFIXES) or word in names()


def resolve(name_or_path: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    path = _locate(str(name_or_path), ROOT, Path(), "recipe", "command line")
    files = _Files()
    own = files.read(path, ROOT)
    own += files.expand([safe_yaml.read_override(word) for word in overrides], Path(), ROOT, (), "command line")
    entries = [entry for part in PARTS for entry in files.part(part, own)] + _without_parts(own)

    trainer = _trainer(entries, path)
    values = _merge(entries, trainer)
    sizes = {name: values.pop(key) for name in layout.FIELDS if (key := f"hardware.{name}") in values}
    extras = {key: values.pop(key, None) for key in OWN_KEYS}
    if not values.get("model_name_or_path"):
        raise UsageError(f"{path} names no model: set `model` or `model_name_or_path`")
    if not any(map(values.get, DATA_SOURCES)):
        raise UsageError(f"{path} names no data: set `dataset_name`")
    for name, value in (extras["env"] or {}).items():
        if not (name and "=" not in name and isinstance(value, str) and "\0" not in name + value):
            raise UsageError(
                f"{path}: env must hold `NAME: text` lines, and {quote(name.partition('=')[0])} is not one"
            )
    hardware = layout.lay_out(**sizes)
    layout.check_heads(hardware, extras["model_config"] or {})
    return Recipe(
        name=path.stem,
        description=extras["description"] or "",
        trainer=trainer,
        arguments={"output_dir": f"outputs/{path.stem}"} | values,
        model_config=extras["model_config"],
        hardware=hardware,
        dataset_columns=extras["dataset_columns"],
        env=extras["env"] or {},
    )


def _locate(word: str, shipped: Path, beside: Path, kind: str, where: str) -> Path:
    if word.lower().endswith(SUFFIXES):
        return beside / os.path.expanduser(word)
    if word not in names(shipped):
        raise unknown(where, kind, word, names(shipped))
    return shipped / f"{word}.yaml"


class _Files:
    """Reads the files of one recipe into one list of entries, where a later one wins."""

    def __init__(self) -> None:
        self.count = 0

    def read(self, path: Path, shipped: Path, chain: tuple[str, ...] = ()) -> list[Entry]:
        self.count += 1
        chain = (*chain, os.path.realpath(path))
        if chain[-1] in chain[:-1]:
            raise UsageError(f"recipes extend each other in a cycle: {' > '.join(chain)}")
        if self.count > MAX_FILES:
            raise UsageError(f"{path}: a recipe may be made of at most {MAX_FILES} files")
        return self.expand(safe_yaml.read(path), path.parent, shipped, chain, str(path))

    def expand(
        self, entries: list[Entry], folder: Path, shipped: Path, chain: tuple[str, ...], source: str
    ) -> list[Entry]:
        base, parts, rest = [], [], []
        for entry in sorted(entries, key=lambda entry: FIRST.index(entry.key) if entry.key in FIRST else len(FIRST)):
            if entry.key == "recipe_version":
                if arguments.convert(entry, "int") > VERSION:
                    raise UsageError(f"{source} is in a newer recipe format than {VERSION}; upgrade neuron-hf")
            elif entry.key == "extends":
                path = _locate(arguments.convert(entry, "str"), shipped, folder, "name", entry.where)
                base += [one for one in self.read(path, shipped, chain) if one.key != "description"]
            elif entry.key == "hardware" and isinstance(entry.value, dict):
                rest += [Entry(f"hardware.{key}", value, entry.where) for key, value in entry.value.items()]
            elif entry.key == "hardware" and (instance := _instance(entry)):
                parts.append(entry._replace(value=[str(PARTS["hardware"] / f"{instance.cores}-cores-fsdp.yaml")]))
                rest.insert(0, Entry("hardware.instance", Plain(instance.name), entry.where))
            elif entry.key in PARTS:
                words = arguments.convert(entry, "list[str]")
                if len(words) == 1 and not words[0].lower().endswith(SUFFIXES):
                    words = [word.strip() for word in words[0].split(",")]
                paths = [_locate(word, PARTS[entry.key], folder, entry.key, entry.where) for word in words]
                parts.append(entry._replace(value=[*map(str, paths)]))
            elif entry.key == "dataset_name":
                rest.append(entry._replace(value=_find_data(entry.value, folder if chain else None)))
            else:
                rest.append(entry)
        return base + parts + rest

    def part(self, part: str, entries: list[Entry]) -> Iterator[Entry]:
        chosen = [entry.value for entry in entries if entry.key == part]
        for path in chosen[-1] if chosen else []:
            for entry in self.read(Path(str(path)), PARTS[part]):
                if entry.key in PARTS:
                    raise UsageError(f"{entry.where}: only a recipe may name a {entry.key} file; use `extends`")
                if entry.key != "description":
                    yield entry


def part(kind: str, name: str) -> dict[str, Written]:
    """The keys of a shipped model, task or hardware file, as they are written."""
    return {entry.key: entry.value for entry in _Files().read(PARTS[kind] / f"{name}.yaml", PARTS[kind])}


def _instance(entry: Entry) -> machines.Instance | None:
    """An instance's name stands for all of its cores, with the model sharded over them."""
    word = entry.value
    if isinstance(word, str) and word.startswith(("trn", "inf", "ml.")) and not word.lower().endswith(SUFFIXES):
        return machines.instance(word)
    return None


def _find_data(name: Written, beside: Path | None) -> Written:
    """Data beside the file that names it comes first, and bundled data after the working folder's."""
    if not isinstance(name, str) or name in safe_yaml.NULLS:
        return name
    if beside and (os.path.exists(beside / name) or glob.glob(name, root_dir=beside, recursive=True)):
        return os.path.abspath(beside / name)
    bundled = os.path.dirname(name) == "data" and os.path.isdir(ROOT / name) and not os.path.exists(name)
    return str(ROOT / name) if bundled else name


def _without_parts(entries: list[Entry]) -> list[Entry]:
    """Choosing a model or hardware file drops what was said of the model or the hardware before it."""
    kept: list[Entry] = []
    for entry in entries:
        if entry.key in ("model", "hardware"):
            stale = ("hardware.",) if entry.key == "hardware" else ("model_name_or_path", "model_config")
            kept = [one for one in kept if not one.key.startswith(stale)]
        elif entry.key != "task":
            kept.append(entry)
    return kept


def _trainer(entries: list[Entry], path: Path) -> str:
    for entry in reversed(entries):
        if entry.key == "trainer":
            if (trainer := arguments.convert(entry, "str")) not in TRAINERS:
                raise unknown(entry.where, "trainer", trainer, TRAINERS)
            return trainer
    for entry in entries:  # a misspelt `task` or `extends` is the likelier fault
        if not any(entry.key in _keys(trainer) for trainer in TRAINERS):
            raise _unknown_key(entry, "sft")
    raise UsageError(f"{path} names no task: set `task` to one of {', '.join(names(PARTS['task']))}, or use `extends`")


def _keys(trainer: str) -> dict[str, Argument]:
    return declared.arguments(trainer) | {key: Argument(annotation) for key, annotation in OWN_KEYS.items()}


def _unknown_key(entry: Entry, trainer: str) -> UsageError:
    if owners := [other for other in TRAINERS if entry.key in _keys(other)]:
        return UsageError(f"{entry.where}: {quote(entry.key)} is for {' and '.join(owners)}, and this is {trainer}")
    known = [*_keys(trainer), *PARTS, "extends", "recipe_version"]
    if entry.key in layout.FIELDS:
        known = [f"hardware.{entry.key}"]
    return unknown(entry.where, "key", entry.key, known)


def _merge(entries: list[Entry], trainer: str) -> dict[str, Any]:
    keys, values = _keys(trainer), dict[str, Any]()
    for entry in entries:
        key, _, inner = (entry.key, "", "") if entry.key.startswith("hardware.") else entry.key.partition(".")
        if key not in keys:
            raise _unknown_key(entry._replace(key=key), trainer)
        value: object
        if inner:
            if "dict" not in keys[key].annotation or key == "model_config":
                raise UsageError(f"{entry.where}: {quote(entry.key)} cannot be set, since {key} is set as a whole")
            before = values.get(key)
            value = (before if isinstance(before, dict) else {}) | {inner: _verbatim(key, entry.value)}
        elif key in ("env", "dataset_columns") and isinstance(entry.value, dict):
            value = _verbatim(key, entry.value)
        else:
            value = arguments.value_of(entry, keys[key])
        if value and value != values.get(key):
            for dependent in DEPENDENTS.get(key, []):
                values.pop(dependent, None)
        values[key] = value
    return values


def _verbatim(key: str, value: Written) -> object:
    """Variables and column templates are text, whatever they look like."""
    if key not in ("env", "dataset_columns"):
        return infer(value)
    if isinstance(value, dict):
        return {name: _verbatim(key, item) for name, item in value.items()}
    return [_verbatim(key, item) for item in value] if isinstance(value, list) else str(value)
