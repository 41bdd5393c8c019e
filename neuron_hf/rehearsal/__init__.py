"""Try a job on the emulator before paying for the hardware."""
