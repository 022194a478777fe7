"""Starts ranks through torch's elastic agent, watches them, and starts them again."""
