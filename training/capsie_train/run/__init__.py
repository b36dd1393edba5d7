"""The parts of a training run: its folder, state, optimiser, loop and logs."""
