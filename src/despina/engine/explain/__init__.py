"""Where each model's time goes, and what would help."""
