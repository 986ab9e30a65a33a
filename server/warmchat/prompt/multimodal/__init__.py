"""Prompt content that is not text: images and soft prompts."""
