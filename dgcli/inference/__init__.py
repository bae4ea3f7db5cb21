"""Using a saved model, without the trainer."""
