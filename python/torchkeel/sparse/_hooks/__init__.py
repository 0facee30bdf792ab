"""Teaches FSDP2, peft and transformers about sparse layers. Each module imports its library."""
