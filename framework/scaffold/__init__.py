"""Creates a user's project from the template, and updates it to a newer Crosstrain."""
