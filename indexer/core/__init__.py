"""What each pod has cached. No I/O."""
