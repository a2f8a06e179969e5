"""Running kvfold without a real fleet: log replay, simulated pods and the demo."""
