"""Readers of the quantized checkpoints that other tools write. None of them rounds again."""
