"""Commands that examine or tune a run: doctor, check, replay, profile and sweep."""
