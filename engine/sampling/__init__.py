"""From logits to the next token, on the host or on a device."""
