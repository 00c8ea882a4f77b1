"""The second stage: calibrators, fitted on rows that they will not be scored on."""
