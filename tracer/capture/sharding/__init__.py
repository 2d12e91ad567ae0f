"""One rank of many, on torch's own distributed stack. Imported only for a sharded trace."""
