"""Reading `harness.yaml`: files, layers, locks and bounds. Nothing here imports the app's own modules."""
