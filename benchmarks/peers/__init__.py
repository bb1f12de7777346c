"""The same work in PyTorch, written to be as fast as its method allows."""
