"""Servers of language models: their architectures, their GPUs, and the step times and limits that follow."""
