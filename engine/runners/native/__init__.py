"""Our own runner for the Llama family: Llama, Mistral, Qwen 2 and 3, SmolLM."""
