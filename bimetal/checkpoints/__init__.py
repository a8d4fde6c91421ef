"""Hugging Face checkpoints. transformers and safetensors are imported only when one is read or written."""
