"""What gateways share through Redis or Valkey: keyed generations, soft prompts and limits."""
