"""Times the runtime's own layers and links, and writes the planner's tables."""
