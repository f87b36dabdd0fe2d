"""Random layers and models, each in a random setting, beside stock PyTorch."""
