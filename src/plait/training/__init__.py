"""One rank's training run: setting up, planning, the loop over steps, saving and the export."""
