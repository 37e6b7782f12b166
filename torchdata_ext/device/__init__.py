"""Moving batches to an accelerator."""
