"""The `torch.backends` entry point. It runs inside every `import torch` of the environment."""


def autoload() -> None:
    from neuron_hf import backend

    if backend.start():
        from neuron_hf.trainer_patches import registry

        registry.watch_imports()
