site_name: neuron-hf
site_description: Unchanged Hugging Face and TRL training scripts on AWS Trainium
site_dir: build/site
theme: readthedocs
hooks: [docs/front_door.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
nav:
  - Training on AWS Trainium: aws_trainium.md
  - Tutorial: tutorial.md
  - Prepare a job:
      - sizing.md
      - rehearsal.md
      - from_gpus.md
      - recipes.md
  - Train:
      - any_script.md
      - changed_models.md
      - distributed.md
      - quantization.md
      - generation.md
      - vllm.md
  - Operate:
      - verify.md
      - clusters.md
      - checkpoints.md
      - cache.md
      - monitoring.md
      - kernels.md
      - xla.md
  - Look up:
      - reference.md
      - models.md
      - support.md
      - glossary.md
  - Understand:
      - architecture.md
      - performance.md
      - emulator.md
