"""From Arrow batches to checked tensors on the job's device, with their keys."""
