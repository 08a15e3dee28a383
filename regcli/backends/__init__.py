"""Where the arithmetic runs. A backend owns the data and a loop's state, and offers its steps."""
