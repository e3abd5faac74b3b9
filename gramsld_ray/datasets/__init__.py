"""Label import and export, and the synthetic dataset."""
