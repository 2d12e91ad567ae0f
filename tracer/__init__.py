"""Exact FLOPs, bytes and memory of any PyTorch model, without weights or a GPU."""
