"""Where an engine's weights come from, and how they are read back from where they are packed."""
