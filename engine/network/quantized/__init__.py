"""Readers for checkpoints that were published quantized, one file for each format."""
