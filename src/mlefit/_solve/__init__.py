"""Choose starts, search for the highest maximum, and have it judged."""
