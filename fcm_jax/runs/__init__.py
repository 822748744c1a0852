"""What is stored: the model card, weights, the run folder, its checkpoints and its logs."""
