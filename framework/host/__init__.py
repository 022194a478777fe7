"""Everything that depends on the operating system, the hardware or Docker. Imports no torch."""
