"""What the user asked for: flags, the environment, config files and the phases."""
