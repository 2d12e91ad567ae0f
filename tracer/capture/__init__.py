"""Run a module on the meta device and record every operator."""
