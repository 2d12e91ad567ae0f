"""What one operator costs."""
