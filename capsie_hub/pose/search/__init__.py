"""The stages that lead from a photograph to a pose. `finder` runs them in order."""
