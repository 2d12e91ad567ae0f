"""The HTML report: one file that works offline. Python gives the figures, and report.js draws them."""
