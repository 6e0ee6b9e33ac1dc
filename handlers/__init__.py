"""The TorchServe handler: the worker's side of the exchange."""
