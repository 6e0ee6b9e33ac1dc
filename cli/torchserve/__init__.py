"""The command's own TorchServe: its process, its model store, and keeping it alive."""
