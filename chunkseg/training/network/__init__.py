"""Training of convolutional networks. Only this package imports PyTorch, from the extra `train`."""
