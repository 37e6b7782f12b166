"""Evidence from failing workers, and the reports made from it."""
