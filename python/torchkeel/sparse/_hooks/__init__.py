"""Teaches peft and transformers about sparse layers. Each module imports its library."""
