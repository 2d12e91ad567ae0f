"""From a name, file, config or module to something that can run, and its inputs."""
