"""The commands that turn a source into another file: apply and audit."""
