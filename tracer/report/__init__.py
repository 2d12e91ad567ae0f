"""Tables, summaries and files. Nothing here changes a figure."""
