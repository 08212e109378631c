"""Sources of batches, and transforms over them."""
