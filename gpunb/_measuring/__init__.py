"""Running code and collecting samples. Nothing here needs IPython or any framework."""
