"""Walk the recorded graph: kinds, sums, the audit and memory."""
