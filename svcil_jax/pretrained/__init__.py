"""Pretrained backbones, loaded from the formats of the Hugging Face hub."""
