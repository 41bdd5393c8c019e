import contextlib
import importlib
import os
import re
import sys
import types

import pytest

from neuron_hf import patching, upstream
from neuron_hf.trainer_patches import registry
from tests.support import processes
from tests.trainer_patches import runs

ONLY_FOR_OLD = {"checkpoint_outside_graph"}


def import_targets():
    targets = (target for targets in registry.ADAPTERS.values() for target in targets)
    return [importlib.import_module(target) for target in targets if not upstream.is_yet_to_come(target)]


def states():
    import_targets()
    found = {name: set() for name in registry.ADAPTERS if name not in runs.PATHS}
    for name, seen in found.items():
        seen.update(registry.outcomes[name, target].state for target in registry.ADAPTERS[name])
    return found


@runs.every_release
def test_probes_apply_only_what_a_release_lacks(release):
    found = runs.value(runs.adapted(release), states)
    assert not [name for name, seen in found.items() if seen - {"applied", "not needed"}]
    applied = {name for name in ONLY_FOR_OLD if "applied" in found[name]}
    assert applied == (set() if release == runs.NEWEST else ONLY_FOR_OLD)


def snapshot(modules):
    classes = [value for module in modules for value in vars(module).values() if isinstance(value, type)]
    return {(owner, name): value for owner in (*modules, *classes) for name, value in vars(owner).items()}


def changes_before_and_after_undo():
    """Runs where every adapter is turned off, so that upstream's own objects can be noted first."""
    modules = [*import_targets(), sys.modules["torch.cuda"]]
    before = snapshot(modules)

    def changed():
        now = snapshot(modules)
        code = [key for key, value in now.items() if callable(value) or isinstance(value, classmethod)]
        return {key[1] for key in code if now[key] is not before.get(key)}

    os.environ["NEURON_HF_DISABLE"] = ",".join(runs.PATHS)
    registry.watch_imports()
    patched = changed()
    registry.undo_all()
    return patched, changed(), sys.modules["trl"].SFTConfig().pad_to_multiple_of


def test_undo_restores_the_very_same_objects():
    patched, left, padding = runs.value(runs.stock("1.15.0"), changes_before_and_after_undo)
    assert {"__post_init__", "from_pretrained", "_lazy_init", "print"} <= patched
    assert left == set()
    assert padding is None


def moved_targets():
    import transformers

    registry.undo_all()
    save = transformers.Trainer._save_rng_state
    del transformers.Trainer._load_rng_state
    registry.ADAPTERS.update(cuda_calls=("trl.trainer.renamed_config",))
    os.environ["NEURON_HF_DISABLE"] = ""
    registry.watch_imports()
    return [
        name for name in registry.ADAPTERS if not registry.usable(name)
    ], transformers.Trainer._save_rng_state is save


def test_a_moved_target_is_reported_by_name_and_nothing_is_half_applied():
    (off, untouched), output = processes.call(runs.adapted(), moved_targets)
    assert off == ["checkpoint_rng", "cuda_calls"]
    assert untouched
    assert re.search("`checkpoint_rng`.*transformers.trainer.*_load_rng_state", output)
    assert re.search("`cuda_calls`.*trl.trainer.renamed_config.*no such module", output)


def test_wrap_keeps_the_kind_of_method():
    class Base:
        def plain(self):
            return self

        @classmethod
        def of_class(cls):
            return cls

        @staticmethod
        def static(value):
            return value

    class Derived(Base):
        pass

    instance = Derived()
    with contextlib.ExitStack() as undo:
        for owner, name in ((Derived, "plain"), (Base, "of_class"), (Base, "static")):
            patching.wrap(owner, name, lambda original, *args: [original(*args)], undo)
        assert (instance.plain(), instance.of_class(), instance.static(1)) == ([instance], [Derived], [1])
    assert (instance.plain(), instance.of_class(), instance.static(1)) == (instance, Derived, 1)
    assert "plain" not in vars(Derived)
    with pytest.raises(AttributeError, match="absent"):
        patching.wrap(types.ModuleType("upstream"), "absent", print, undo)


def test_each_adapter_explains_itself():
    for name in registry.ADAPTERS.keys() - runs.PATHS:
        text = importlib.import_module(registry.module_of(name)).__doc__
        assert "Why:" in text and "Remove when:" in text, name
