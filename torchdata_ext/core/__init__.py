"""What every other package builds on. Nothing here imports from above."""
