"""A trained model in use: load, predict, score and export. Nothing here imports the trainer."""
