"""Small reference models in plain PyTorch, for tests and examples. They are not installed with the package."""
