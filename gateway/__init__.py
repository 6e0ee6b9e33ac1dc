"""The TorchServe client, and the state of running generations."""
