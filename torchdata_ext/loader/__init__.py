"""The DataLoader and its worker engine."""
