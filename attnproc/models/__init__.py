"""Knowledge of diffusers models: their attention layers, and the position of the target tokens in their sequences."""
