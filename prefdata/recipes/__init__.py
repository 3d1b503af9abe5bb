"""From a recipe to the commands of both programs. The trainer describes its own to us."""
