"""Readers and writers of other tools' quantized checkpoints. None of them rounds again."""
