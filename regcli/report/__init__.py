"""What all jobs share to show a result: JSON, the terminal, files, the HTML page and the plot."""
