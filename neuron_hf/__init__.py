"""Hugging Face training on AWS Trainium. Scripts need not import this package: `import torch` activates it."""

__version__ = "0.1.0"
