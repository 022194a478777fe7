"""One module a race, each with `race(setup) -> Result`."""
