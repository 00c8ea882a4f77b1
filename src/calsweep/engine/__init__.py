"""The stages of a job: plan, fit, summarise, measure and gate. Start at pipeline.py."""
